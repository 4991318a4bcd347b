"""Judge a machine, from the bottom of the stack up."""

from collections.abc import Callable
from dataclasses import replace

from ds_xpu.commands.child import describe
from ds_xpu.commands.findings import Check
from ds_xpu.report.checks import (
    accelerator,
    compilers,
    drivers,
    filters,
    host,
    libraries,
    nodes,
    pci,
    pytorch,
    sycl,
    triton,
    variables,
)
from ds_xpu.report.checks.blame import assign_blame
from ds_xpu.report.machine import Machine, host_devices

_Layers = tuple[Callable[[Machine], Check], ...]

_BUS: _Layers = (pci.devices, pci.resizable_bar, pci.kernel_driver, pci.peer_access)
_NODES: _Layers = (nodes.present, nodes.access, nodes.by_path)
_LEVEL_ZERO: _Layers = (
    libraries.libstdcxx,
    drivers.level_zero_loader,
    drivers.level_zero_driver,
    libraries.versions,
)
_RUNTIMES: _Layers = (drivers.opencl_driver, sycl.runtime, sycl.adapters)
_SOFTWARE: _Layers = (
    *(pytorch.imports, pytorch.build, pytorch.devices, pytorch.compute, pytorch.companions),
    *(accelerator.imports, accelerator.choice, accelerator.patches, accelerator.legacy_packages),
    *(variables.own_settings, filters.affinity_mask, filters.device_selector, filters.device_order),
    *(variables.opencl_icd, variables.sycl_cache, sycl.library_path),
    *(variables.oneccl, variables.sysman, variables.tmpdir),
    *(compilers.cxx, compilers.sycl, compilers.cache, triton.toolchain),
    *(host.cpu, host.memory, host.pidfd),
)


def judge(machine: Machine) -> list[Check]:
    # What is seen to work outranks what the layers below it suggest.
    computes = bool(machine.torch_devices and machine.probe("torch").facts.get("computed_on"))
    works = computes and not pytorch.on_integrated_instead(machine)
    skipped, reason = _layers_that_do_not_apply(machine, works)

    checks = []
    for layer in (*_BUS, *_NODES, *_LEVEL_ZERO, *_RUNTIMES):
        check = _run(layer, machine)
        checks.append(Check(check.id, "skip", reason) if layer in skipped else check)
    below_torch = len(checks)
    checks = assign_blame([*checks, *(_run(layer, machine) for layer in _SOFTWARE)])
    return [
        replace(check, status="warn") if works and check.status == "fail" else check
        for check in checks[:below_torch]
    ] + checks[below_torch:]


def _run(layer: Callable[[Machine], Check], machine: Machine) -> Check:
    """A machine odd enough to break one check is the one that most needs the others."""
    try:
        return layer(machine)
    except Exception as error:
        summary = f"The check {layer.__name__} broke: {describe(error)}"
        return Check("report.check", "warn", summary, "Please send this to ds_xpu's maintainers.")


def _layers_that_do_not_apply(machine: Machine, torch_works: bool) -> tuple[_Layers, str]:
    if host_devices():
        return (*_BUS, *_NODES, *_LEVEL_ZERO), "Host devices need no GPU."
    if machine.is_wsl:
        return _BUS, "Under WSL, Windows drives the GPU."
    if not machine.gpus and machine.all_devices:
        return (*_BUS, *_NODES), "Level Zero has a GPU that sysfs does not show."
    if not machine.gpus and torch_works:
        layers = (*_BUS, *_NODES, *_LEVEL_ZERO, drivers.opencl_driver, sycl.adapters)
        return layers, "torch has an XPU that neither sysfs nor Level Zero shows."
    return (), ""
