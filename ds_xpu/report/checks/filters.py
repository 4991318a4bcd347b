"""The variables that choose among devices."""

import os

from ds_xpu.commands.child import Facts
from ds_xpu.commands.findings import Check, fix
from ds_xpu.hardware import masks
from ds_xpu.hardware.masks import HIERARCHY, MASK, PCI_ORDER
from ds_xpu.hardware.selector import SELECTOR, Filter, parse_selector, selected
from ds_xpu.report.machine import Machine, host_devices


def affinity_mask(machine: Machine) -> Check:
    mask = os.environ.get(MASK, "")
    try:
        mode = masks.hierarchy(os.environ, machine.gpus)
    except ValueError as error:
        return _malformed("env.affinity-mask", error, HIERARCHY)
    try:
        masks.parse_mask(mask)
    except ValueError as error:
        return _malformed("env.affinity-mask", error, MASK)
    if not mask:
        return Check("env.affinity-mask", "ok", f"{MASK} hides nothing.")

    tiles = [1] * host_devices() or [len(d["tile_uuids"]) or 1 for d in machine.all_devices]
    if not tiles:
        return Check("env.affinity-mask", "skip", f"{MASK}={mask} has no devices to choose from.")
    advice = fix(f"Name devices from 0 to {len(tiles) - 1}, or use them all:", f"unset {MASK}")
    if "." in mask and mode != "COMPOSITE":
        advice = fix("Entries of the form card.tile need this:", f"export {HIERARCHY}=COMPOSITE")

    left = masks.masked_devices(mask, mode, tiles) if host_devices() else machine.masked_devices
    if not left:
        return Check("env.affinity-mask", "fail", f"{MASK}={mask} hides every device.", advice)
    if not host_devices() and not machine.usable(machine.masked_devices):
        summary = f"{MASK}={mask} leaves only the integrated GPU."
        return Check("env.affinity-mask", "fail", summary, fix("Use the others:", f"unset {MASK}"))
    if unused := [
        entry for entry in mask.split(",") if not masks.masked_devices(entry, mode, tiles)
    ]:
        summary = f"In {MASK}={mask}, no device is {' or '.join(unused)}."
        return Check("env.affinity-mask", "warn", summary, advice)
    return Check("env.affinity-mask", "ok", f"{MASK}={mask} leaves {len(left)} of {len(tiles)}.")


def device_selector(machine: Machine) -> Check:
    selector = os.environ.get(SELECTOR, "")
    try:
        filters = parse_selector(selector)
    except ValueError as error:
        return _malformed("env.device-selector", error, SELECTOR)
    if not filters:
        return Check("env.device-selector", "ok", f"{SELECTOR} hides nothing.")
    if host_devices() and _hides_the_cpu(filters):
        summary = f"{SELECTOR}={selector} hides the CPU, so kernels fall back to torch ops."
        advice = fix("For host devices, do without:", f"unset {SELECTOR}")
        return Check("env.device-selector", "warn", summary, advice)
    candidates = machine.usable(machine.masked_devices)
    if not host_devices() and candidates and not machine.usable(selected_devices(machine)):
        summary = f"{SELECTOR}={selector} leaves torch no Level Zero GPU to train on."
        advice = fix(
            "Its numbers count from 0 among what the mask leaves. For all:", f"unset {SELECTOR}"
        )
        return Check("env.device-selector", "fail", summary, advice)
    return Check("env.device-selector", "ok", f"{SELECTOR}={selector}")


def device_order(machine: Machine) -> Check:
    if os.environ.get(PCI_ORDER, "0") == "0":
        return Check("env.device-order", "ok", "Discrete GPUs come first.")
    if host_devices() or len({gpu.discrete for gpu in machine.gpus}) < 2:
        return Check("env.device-order", "ok", "Devices are in the order of their PCI addresses.")
    summary = f"{PCI_ORDER} numbers the integrated GPU ahead of the discrete ones."
    return Check("env.device-order", "fail", summary, fix("Do without:", f"unset {PCI_ORDER}"))


def selected_devices(machine: Machine) -> list[Facts]:
    """What the mask and then the selector leave. SYCL leaves nothing to a malformed selector."""
    devices = machine.masked_devices
    try:
        numbers = selected(os.environ.get(SELECTOR, ""), list(map(str, range(len(devices)))))
    except ValueError:
        return []
    return [devices[int(number)] for number in numbers]


def _hides_the_cpu(filters: list[Filter]) -> bool:
    naming = [each for each in filters if each.backend in ("*", "opencl") and each.device != "gpu"]
    if any(each.discards and each.device in ("*", "cpu") for each in naming):
        return True
    return any(not each.discards for each in filters) and all(each.discards for each in naming)


def _malformed(check_id: str, error: ValueError, variable: str) -> Check:
    return Check(
        check_id, "fail", str(error), fix("Correct it, or do without:", f"unset {variable}")
    )
