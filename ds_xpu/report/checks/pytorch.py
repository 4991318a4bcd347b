"""torch: that it imports, is the XPU build, sees the devices and computes on them."""

from importlib import metadata

from packaging.requirements import Requirement
from packaging.version import Version

from ds_xpu.commands.findings import Check, count, fix
from ds_xpu.launch import legacy
from ds_xpu.report.checks.blame import Symptom, is_known_as, known_fix
from ds_xpu.report.checks.drivers import BELOW_THE_DRIVER, install_command
from ds_xpu.report.machine import Machine, host_devices, installed_version
from ds_xpu.report.probes.companions import COMPANIONS
from ds_xpu.versions import TESTED_TORCH

_INDEX = "--index-url https://download.pytorch.org/whl"
# Before it, torch mixed integrated GPUs with discrete ones and did not know the newer cards.
_OLDEST_SOUND_TORCH = Version("2.7")
_FIRST_SILENT_TORCH = Version("2.14")  # its xccl.cpp discards the result of every collective
_PINNED_RUNTIMES = ("intel-sycl-rt", "intel-cmplr-lib-ur", "oneccl")


def imports(machine: Machine) -> Check:
    outcome = machine.probe("torch")
    if "version" in outcome.facts:
        return Check("torch.import", "ok", f"torch {outcome.facts['version']}")
    if outcome.facts.get("missing") == "torch":
        advice = fix("Install it:", _install_torch())
        return Check("torch.import", "fail", "torch is not installed.", advice)
    if outcome.timed_out:
        advice = fix(
            "On a slow file system, raise --timeout. Otherwise, this shows where it stops:",
            "python -X importtime -c 'import torch'",
        )
        return Check("torch.import", "fail", outcome.problem, advice)
    return Symptom(
        "torch.import",
        "fail",
        outcome.problem,
        known_fix(outcome, fix("Reinstall it:", _install_torch("--force-reinstall"))),
        causes=("env.settings",),
        # torch imports an installed IPEX by itself.
        suspects=(
            "env.library-path",
            *(["legacy.packages"] if _names_legacy(outcome.problem) else []),
        ),
    )


def build(machine: Machine) -> Check:
    facts = machine.probe("torch").facts
    if "version" not in facts:
        return Symptom("torch.build", "fail", "torch did not import.", causes=("torch.import",))
    if host_devices():
        return Check("torch.build", "ok", "Host devices work with any build.")
    if not facts["xpu_build"]:
        summary = (
            f"torch {facts['version']} is not the XPU build; another install can replace that."
        )
        advice = fix("Install the XPU build:", _install_torch("--force-reinstall"))
        return Symptom("torch.build", "fail", summary, advice, causes=("pci.devices",))

    upgrade = fix("Upgrade it:", _install_torch("--upgrade"))
    if Version(facts["version"]).release < _OLDEST_SOUND_TORCH.release:
        summary = f"torch {facts['version']} fails on newer GPUs, and beside an integrated one."
        return Check("torch.build", "warn", summary, upgrade)
    if unmet := _unmet_pins():
        found = ", ".join(
            f"{pin.name} {installed_version(pin.name) or 'is absent'}" for pin in unmet
        )
        command = "pip install " + " ".join(f"'{pin.name}{pin.specifier}'" for pin in unmet)
        summary = f"torch was built for other libraries than those installed: {found}."
        return Check("torch.build", "warn", summary, fix("Install the ones that it pins:", command))
    has_bindings = any(p.module == legacy.BINDINGS and not p.mismatch for p in legacy.installed())
    if len(machine.torch_devices) > 1 and not (facts["xccl"] or has_bindings):
        return Check("torch.build", "warn", "This torch has no xccl to join devices with.", upgrade)
    is_silent = Version(facts["version"]).release >= _FIRST_SILENT_TORCH.release
    if is_silent and len(machine.torch_devices) > 1:
        summary = f"torch {facts['version']} raises nothing when a collective fails."
        return Check("torch.build", "warn", summary, fix("Install a tested one:", _install_torch()))
    return Check("torch.build", "ok", "The XPU build" + (", with xccl." if facts["xccl"] else "."))


def companions(machine: Machine) -> Check:
    """Transformers and LLaMA-Factory import these if they are there, and die with them."""
    names = [name for name in COMPANIONS if installed_version(name)]
    if not names or "version" not in machine.probe("torch").facts:
        return Check("torch.companions", "skip", "Neither torchvision nor torchaudio is in use.")
    if problem := machine.probe("companions").problem:
        advice = fix(
            "Install the builds that match torch:",
            f"pip uninstall {' '.join(names)}",
            _install_torch(*names),
        )
        return Check("torch.companions", "fail", problem, advice)
    return Check("torch.companions", "ok", f"{' and '.join(names)} match torch.")


def devices(machine: Machine) -> Check:
    if host_devices():
        return Check("torch.devices", "skip", "Host devices are all torch's cpu.")
    outcome = machine.probe("torch")
    summary = outcome.problem if "devices" not in outcome.facts else "torch sees no XPU."
    if machine.torch_devices:
        if not on_integrated_instead(machine):
            return Check("torch.devices", "ok", count(len(machine.torch_devices), "XPU"))
        summary = "torch sees only the integrated GPU, not the discrete one beside it."
    return Symptom(
        "torch.devices",
        "fail",
        summary,
        known_fix(outcome, _trace_advice("torch.xpu.init()")),
        causes=(
            *BELOW_THE_DRIVER,
            *("level-zero.driver", "sycl.runtime", "sycl.adapters", "torch.build"),
            *("env.affinity-mask", "env.device-selector", "env.device-order"),
        ),
        suspects=("env.library-path",),
    )


def compute(machine: Machine) -> Check:
    outcome = machine.probe("torch")
    if names := outcome.facts.get("computed_on"):
        where = names[0] if len(names) == 1 else f"each of {len(names)} devices"
        return Check("torch.compute", "ok", f"A copy, a matmul and a backward pass, on {where}.")

    suspects: tuple[str, ...] = ("env.library-path", "torch.build")
    advice = known_fix(outcome, _trace_advice('x = torch.ones(9, 9, device="xpu"); print(x @ x)'))
    if is_known_as(outcome.problem, "log.onednn-engine", "log.onednn-op"):
        suspects = ("env.opencl-icd", "opencl.driver", *suspects, "legacy.packages")
        advice = _engine_advice(machine)
    elif outcome.crashed:
        suspects = ("env.sycl-cache", *suspects)
    causes = ("torch.import", "torch.devices")
    summary = outcome.problem or "There is no device."
    return Symptom("torch.compute", "fail", summary, advice, causes=causes, suspects=suspects)


def on_integrated_instead(machine: Machine) -> bool:
    return bool(machine.masked_devices) and not machine.usable(machine.masked_devices)


def _engine_advice(machine: Machine) -> str:
    """For when no other check has found one of the known causes."""
    usable = machine.usable(machine.all_devices)
    if 0 < len(usable) < len(machine.all_devices):
        mask = ",".join(str(i) for i, device in enumerate(machine.all_devices) if device in usable)
        return fix("Hide the integrated GPU from oneDNN:", f"export ZE_AFFINITY_MASK={mask}")
    advice = "Bring torch and both GPU drivers up to date, so that they agree:"
    drivers = (install_command(machine, part) for part in ("driver", "opencl"))
    return fix(advice, _install_torch("--upgrade"), *drivers)


def _unmet_pins() -> list[Requirement]:
    requirements = metadata.requires("torch") if installed_version("torch") else None
    return [
        pin
        for pin in map(Requirement, requirements or [])
        if pin.name in _PINNED_RUNTIMES
        and (pin.marker is None or pin.marker.evaluate({"extra": ""}))
        and not pin.specifier.contains(installed_version(pin.name) or "0", prereleases=True)
    ]


def _names_legacy(problem: str) -> bool:
    is_named = legacy.IPEX in problem or legacy.BINDINGS in problem
    return is_named or is_known_as(problem, "log.ipex-mismatch")


def _install_torch(*options: str) -> str:
    return " ".join(
        [
            "pip install",
            *options,
            f"torch=={TESTED_TORCH} {_INDEX}/{'cpu' if host_devices() else 'xpu'}",
        ]
    )


def _trace_advice(code: str) -> str:
    command = f"SYCL_UR_TRACE=1 python -c 'import torch; {code}' 2>&1 | ds_xpu_report explain -"
    return fix("Trace the runtime, and have the trace explained:", command)
