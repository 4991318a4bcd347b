"""The cards on the bus, and the kernel's hold on them."""

import os
import re
from collections import Counter

from ds_xpu.commands.findings import GIB, Check, fix
from ds_xpu.hardware.pci import Gpu
from ds_xpu.report.checks.blame import Symptom
from ds_xpu.report.machine import Machine

_PEER_KEYS = {"NEOReadDebugKeys": "1", "ForceZeDeviceCanAccessPerReturnValue": "0"}
NO_PEER_ACCESS = "export " + " ".join(f"{name}={value}" for name, value in _PEER_KEYS.items())
_REHEARSE = "export DS_XPU_HOST_DEVICES=4"
_GPU_DRIVERS = ("i915", "xe")
_MEMORY_BAR = 2
_PEER_FAULT_FIXED_IN = (7, 1)


def devices(machine: Machine) -> Check:
    if not machine.gpus:
        advice = "Run this on a node that has one (in a virtual machine, pass it through)."
        advice = fix(f"{advice} To train on the CPU instead:", _REHEARSE)
        return Check("pci.devices", "fail", "There is no Intel GPU on the PCI bus.", advice)
    models = Counter(gpu.model for gpu in machine.gpus)
    summary = ", ".join(f"{number} x {model}" for model, number in models.items())
    if not any(gpu.suits_torch for gpu in machine.gpus):
        summary += ": integrated graphics of a kind that torch is not known to support."
        return Check("pci.devices", "warn", summary, fix("To train on the CPU instead:", _REHEARSE))
    return Check("pci.devices", "ok", summary)


def resizable_bar(machine: Machine) -> Check:
    sizes = {gpu: _bar_size(machine, gpu) for gpu in machine.gpus if gpu.discrete}
    if not any(sizes.values()):
        return Check("pci.resizable-bar", "skip", "No discrete card shows the size of its BAR.")
    # Without it the window is 256 MiB, and with it the card's whole memory.
    small = [gpu for gpu, size in sizes.items() if 0 < size < GIB]
    if not small:
        return Check("pci.resizable-bar", "ok", "On.")
    gpu = max(small, key=lambda gpu: gpu.driver == "xe")
    effect = "The xe driver cannot compute without it" if gpu.driver == "xe" else "Copies are slow"
    return Check(
        "pci.resizable-bar",
        "fail" if gpu.driver == "xe" else "warn",
        f"Resizable BAR is off for the {_named(gpu)} ({sizes[gpu] >> 20} MiB). {effect}.",
        "In the firmware settings, turn on Above 4G Decoding and Resizable BAR, and turn off CSM.",
    )


def kernel_driver(machine: Machine) -> Check:
    if not machine.gpus:
        return Symptom("pci.driver", "fail", "No card to drive.", causes=("pci.devices",))
    for gpu in machine.training_gpus:
        if gpu.driver is None:
            module = _proper_driver(gpu)
            summary = f"No kernel driver has taken the {_named(gpu)}, on Linux {machine.kernel}."
            advice = "Load it. If the card stays unbound, it needs a newer kernel or firmware:"
            commands = f"sudo modprobe {module}", f"sudo dmesg | grep {gpu.address}"
            return Check("pci.driver", "fail", summary, fix(advice, *commands))
        if gpu.driver not in _GPU_DRIVERS:
            summary = f"The {_named(gpu)} is bound to {gpu.driver}, not to a GPU driver."
            advice = (
                "Unless a virtual machine is meant to have it, remove what this finds and reboot:"
            )
            command = f"grep -r {gpu.driver[:4]} /etc/modprobe.d /proc/cmdline"
            return Check("pci.driver", "fail", summary, fix(advice, command))
    for gpu in machine.training_gpus:
        if gpu.driver == "xe" and gpu.discrete and _proper_driver(gpu) == "i915":
            summary = f"The {_named(gpu)} is bound to xe, where Level Zero may not find it."
            advice = "Give it to i915: remove the force_probe settings that this finds, and reboot:"
            command = "grep -r force_probe /etc/default/grub /etc/modprobe.d"
            return Check("pci.driver", "warn", summary, fix(advice, command))
    drivers = " and ".join(sorted({str(gpu.driver) for gpu in machine.training_gpus}))
    return Check("pci.driver", "ok", f"{drivers}, on Linux {machine.kernel}")


def peer_access(machine: Machine) -> Check:
    if len(visible_arc_cards(machine)) < 2:
        return Check("pci.peer-access", "skip", "Concerns only several cards under xe.")
    if peer_access_is_off():
        return Check("pci.peer-access", "ok", "Turned off by the driver's debug keys.")
    if tuple(map(int, re.findall(r"\d+", machine.kernel)[:2])) >= _PEER_FAULT_FIXED_IN:
        return Check("pci.peer-access", "ok", "This kernel can share memory between cards.")
    return Check(
        "pci.peer-access",
        "warn",
        f"On Linux {machine.kernel}, xe can refuse allocations when a process sees several cards.",
        fix("If you meet OUT_OF_DEVICE_MEMORY, move to Linux 7.1 or later, or:", NO_PEER_ACCESS),
    )


def visible_arc_cards(machine: Machine) -> list[Gpu]:
    """The discrete cards under xe that a rank would see."""
    addresses = {device["address"] for device in machine.masked_devices}
    return [g for g in machine.gpus if g.discrete and g.driver == "xe" and g.address in addresses]


def peer_access_is_off() -> bool:
    return _PEER_KEYS.items() <= os.environ.items()


def _proper_driver(gpu: Gpu) -> str:
    if gpu.record:
        return gpu.record.family.kernel_driver
    return "xe" if gpu.suits_torch else "i915"  # every new model is xe's


def _bar_size(machine: Machine, gpu: Gpu) -> int:
    try:
        regions = (machine.root / "sys/bus/pci/devices" / gpu.address / "resource").read_text()
    except OSError:  # sandboxes hide attributes
        return 0
    start, end, _flags = (int(word, 16) for word in regions.splitlines()[_MEMORY_BAR].split())
    return end - start + 1 if end else 0


def _named(gpu: Gpu) -> str:
    return f"{gpu.model} at {gpu.address}"
