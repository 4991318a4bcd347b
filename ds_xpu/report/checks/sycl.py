"""The SYCL runtime, and the search path that can pair it with another release's libraries."""

import filecmp
import os
import shlex
from pathlib import Path

from ds_xpu.commands.findings import Check, Status, fix
from ds_xpu.report.checks.blame import Symptom, is_known_as
from ds_xpu.report.checks.drivers import BELOW_THE_DRIVER, upgrade_loader
from ds_xpu.report.machine import Machine, host_devices
from ds_xpu.runtime.errors import KernelError
from ds_xpu.runtime.install import by_soname, find_runtime

# These find each other through RUNPATH, which LD_LIBRARY_PATH outranks.
_RUNTIME_LIBRARIES = ("libur_loader", "libsycl", "libur_adapter_*", "libumf")


def runtime(machine: Machine) -> Check:
    try:
        found = find_runtime()
    except KernelError as error:
        if host_devices():
            advice = fix("Install it:", "pip install intel-sycl-rt intel-opencl-rt")
            return Check(
                "sycl.runtime", "warn", f"Kernels fall back to torch ops: {error}.", advice
            )
        advice = "Load the oneAPI module that this torch was built with."
        causes = ("pci.devices", "torch.build")
        return Symptom("sycl.runtime", "fail", f"{error}.", advice, causes=causes)
    outcome = machine.probe("sycl")
    if outcome.facts.get("loaded"):
        return Check("sycl.runtime", "ok", f"{found.version}, {found.library}")
    advice = _reinstall(found.version)
    return Symptom("sycl.runtime", "fail", outcome.problem, advice, suspects=("env.library-path",))


def adapters(machine: Machine) -> Check:
    outcome = machine.probe("sycl")
    if not outcome.facts.get("loaded"):
        return Check("sycl.adapters", "skip", "The runtime did not load.")
    if errors := outcome.facts.get("adapter_errors"):
        summary = f"An adapter does not load: {errors[0]}"
        if is_known_as(errors[0], "log.level-zero-loader-old", "log.level-zero-loader-missing"):
            causes = ("pci.devices", "level-zero.loader")
            status: Status = "skip" if host_devices() else "fail"
            return Symptom("sycl.adapters", status, summary, upgrade_loader(machine), causes=causes)
        advice = _reinstall(find_runtime().version)
        return Symptom("sycl.adapters", "fail", summary, advice, suspects=("env.library-path",))
    if host_devices():
        return Check("sycl.adapters", "ok", "They load.")
    loader = machine.probe("level_zero").facts.get("loader")
    if outcome.facts.get("loader_restarted"):
        summary = (
            f"{loader} is too old for this SYCL runtime: it makes the adapters read freed memory, "
            "so any start may crash."
        )
        return Symptom(
            "sycl.adapters", "fail", summary, upgrade_loader(machine), causes=("pci.devices",)
        )
    if "level_zero" in outcome.facts.get("backends", []):
        return Check("sycl.adapters", "ok", " and ".join(outcome.facts["backends"]))
    problem = outcome.problem or "The Level Zero adapter does not start"
    return Symptom(
        "sycl.adapters",
        "fail",
        f"{problem}, though {loader} sees the GPU.",
        upgrade_loader(machine),
        causes=(*BELOW_THE_DRIVER, "level-zero.driver", "env.device-selector"),
        suspects=("env.library-path",),
    )


def library_path(machine: Machine) -> Check:
    entries = [entry for entry in os.environ.get("LD_LIBRARY_PATH", "").split(":") if entry]
    try:
        folder = find_runtime().library.parent
    except KernelError:
        return Check("env.library-path", "skip", "There is no SYCL runtime to shadow.")
    own = [path for stem in _RUNTIME_LIBRARIES for path in by_soname(folder, stem)]

    kept, intruders = list(entries), []
    # Taking one entry out can uncover the next.
    while intruder := _first_intruder(own, kept):
        intruders.append(intruder)
        kept.remove(intruder[0])
    if not intruders:
        return Check("env.library-path", "ok", "LD_LIBRARY_PATH leaves the SYCL runtime alone.")
    entry, library = intruders[0]
    source = "setvars.sh" if "SETVARS_COMPLETED" in os.environ else "setvars.sh, a module or conda"
    command = f"export LD_LIBRARY_PATH={shlex.quote(':'.join(kept))}"
    return Check(
        "env.library-path",
        "warn",
        f"{entry}, on LD_LIBRARY_PATH, has another release's {library}, which shadows the one in "
        f"{folder}.",
        fix(
            f"Do not load {source} with pip's torch. For this shell:",
            command if kept else "unset LD_LIBRARY_PATH",
        ),
    )


def _first_intruder(libraries: list[Path], entries: list[str]) -> tuple[str, str] | None:
    for library in libraries:
        entry = next((e for e in entries if os.access(Path(e, library.name), os.R_OK)), None)
        if entry and not filecmp.cmp(library, Path(entry, library.name)):
            return entry, library.name
    return None


def _reinstall(version: str) -> str:
    return fix("Reinstall the runtime:", f"pip install --force-reinstall intel-sycl-rt=={version}")
