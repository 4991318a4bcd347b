"""The user-space drivers: Level Zero for torch's kernels, OpenCL for its matmuls."""

import os

from ds_xpu.commands.findings import Check, count, fix
from ds_xpu.report.checks.blame import Symptom, is_known_as, known_fix
from ds_xpu.report.machine import Machine, host_devices

_PACKAGES = {  # Debian's and Ubuntu's name, then that on RPM systems
    "loader": ("libze1", "level-zero"),
    "driver": ("libze-intel-gpu1", "intel-level-zero-gpu"),
    "opencl": ("intel-opencl-icd", "intel-opencl"),
}
_FROM_INTEL = "from Intel's repository (https://dgpu-docs.intel.com)"
BELOW_THE_DRIVER = ("pci.devices", "nodes.present", "nodes.access", "level-zero.loader")


def level_zero_loader(machine: Machine) -> Check:
    outcome = machine.probe("level_zero")
    if "loader" in outcome.facts:
        return Check("level-zero.loader", "ok", outcome.facts["loader"])
    advice = fix("Install it:", install_command(machine, "loader"))
    if is_known_as(outcome.problem, "log.level-zero-loader-missing"):
        summary = "The Level Zero loader, libze_loader.so.1, is not installed."
    else:
        summary = outcome.problem
        advice = fix(
            "Take any other copy off LD_LIBRARY_PATH, or:", install_command(machine, "loader")
        )
    return Symptom("level-zero.loader", "fail", summary, advice, causes=("pci.devices",))


def level_zero_driver(machine: Machine) -> Check:
    outcome = machine.probe("level_zero")
    command = install_command(machine, "driver")
    if error := outcome.facts.get("driver_error"):
        summary = f"The Level Zero GPU driver does not load: {error}"
        advice = fix("Install it. OpenCL can list the GPU without it; torch cannot:", command)
        return Symptom("level-zero.driver", "fail", summary, advice, causes=("pci.devices",))

    upgrade = fix(f"The driver may be older than the card. Upgrade it {_FROM_INTEL}:", command)
    if not machine.usable(machine.all_devices):
        found = "only the integrated GPU" if machine.all_devices else "no GPU"
        status = outcome.facts.get("status")
        summary = f"Level Zero finds {found}" + (f" (zeInit gives {status:#x})." if status else ".")
        return Symptom(
            "level-zero.driver",
            "fail",
            outcome.problem or summary,
            known_fix(outcome, upgrade),
            causes=(*BELOW_THE_DRIVER, "pci.resizable-bar"),
            suspects=("pci.driver",),
        )

    listed = {device["address"] for device in machine.all_devices}
    for gpu in machine.training_gpus if None not in listed else ():
        if gpu.address not in listed and machine.node_errors.get(gpu.address, True) is None:
            summary = f"Level Zero does not list the {gpu.model} at {gpu.address}."
            causes = ("pci.resizable-bar", "pci.driver")
            return Symptom("level-zero.driver", "warn", summary, upgrade, causes=causes)
    versions = ", ".join(outcome.facts["versions"])
    devices = count(len(machine.all_devices), "device")
    return Check("level-zero.driver", "ok", f"version {versions}, with {devices}")


def opencl_driver(machine: Machine) -> Check:
    outcome, kind = machine.probe("opencl"), "CPU" if host_devices() else "GPU"
    if found := outcome.facts.get("devices"):
        return Check("opencl.driver", "ok", f"OpenCL sees {count(found, kind)}.")
    causes: tuple[str, ...] = ("sycl.runtime", "env.library-path")
    if host_devices():
        effect = "so host devices cannot run SYCL kernels"
        advice = fix("Install Intel's OpenCL runtime for CPUs:", "pip install intel-opencl-rt")
    else:
        effect = "and torch's matmuls need one"
        advice = fix("Install the GPU's OpenCL driver:", install_command(machine, "opencl"))
        if "CONDA_PREFIX" in os.environ and any(machine.root.glob("etc/OpenCL/vendors/intel*")):
            command = "export OCL_ICD_VENDORS=/etc/OpenCL/vendors"
            advice = fix(
                "conda's OpenCL loader overlooks the system's drivers. Name them:", command
            )
        causes += (*BELOW_THE_DRIVER, "level-zero.driver")
    summary = outcome.problem or f"OpenCL sees no {kind}, {effect}."
    suspects = ("env.opencl-icd",)
    return Symptom("opencl.driver", "warn", summary, advice, causes=causes, suspects=suspects)


def upgrade_loader(machine: Machine) -> str:
    advice = f"Upgrade the Level Zero loader to 1.21 or later, {_FROM_INTEL}:"
    return fix(advice, install_command(machine, "loader"))


def install_command(machine: Machine, part: str) -> str:
    deb, rpm = _PACKAGES[part]
    if (machine.root / "usr/bin/zypper").exists():
        return f"sudo zypper install {rpm}"
    if (machine.root / "usr/bin/dnf").exists():
        return f"sudo dnf install {rpm}"
    return f"sudo apt install {deb}"
