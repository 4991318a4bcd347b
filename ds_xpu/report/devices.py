"""The table of devices: those that a job gets, and the others with what hides them."""

import os
from typing import Any

from ds_xpu.commands.child import Facts
from ds_xpu.commands.findings import GIB, Table
from ds_xpu.hardware import masks
from ds_xpu.hardware.pci import Gpu
from ds_xpu.hardware.selector import SELECTOR
from ds_xpu.report.checks.filters import selected_devices
from ds_xpu.report.machine import Machine, host_devices

_Row = dict[str, Any]


def device_table(machine: Machine) -> Table:
    rows = _host_rows() if host_devices() else _gpu_rows(machine)
    visible = (row for row in rows if not row["hidden"])
    for index, row in enumerate(visible):
        row["index"] = index
    return Table("devices", "Devices", rows)


def _row(
    name: str,
    address: str | None = None,
    tiles: int | None = None,
    memory: int | None = None,
    fp64: bool | None = None,
    hidden: str | None = None,
) -> _Row:
    return {
        "index": None,
        "name": name,
        "address": address,
        "tiles": tiles,
        "memory_gib": round(memory / GIB, 1) if memory else None,
        "fp64": fp64,
        "hidden": hidden,
    }


def _host_rows() -> list[_Row]:
    try:
        mode = masks.hierarchy(os.environ)
        left = masks.masked_devices(os.environ.get(masks.MASK, ""), mode, [1] * host_devices())
    except ValueError:
        left = []
    numbers = {int(entry.partition(".")[0]) for entry in left}
    return [
        _row("host device (CPU)", fp64=True, hidden=None if n in numbers else f"by {masks.MASK}")
        for n in range(host_devices())
    ]


def _gpu_rows(machine: Machine) -> list[_Row]:
    rows = [_level_zero_row(machine, device) for device in machine.all_devices]
    listed = {row["address"] for row in rows}
    if None not in listed:
        rows += [_unlisted_row(machine, gpu) for gpu in machine.gpus if gpu.address not in listed]
    return rows or [
        _row(device["name"], memory=device["memory"], fp64=device["fp64"])
        for device in machine.torch_devices
    ]


def _level_zero_row(machine: Machine, device: Facts) -> _Row:
    # A mask that names one tile of a card leaves a device with that tile's UUID.
    uuids = (device["uuid"], *device["tile_uuids"])
    masked = next((other for other in machine.masked_devices if other["uuid"] in uuids), None)
    hidden: str | None
    if masked is None:
        hidden = f"by {masks.MASK}"
    elif masked not in selected_devices(machine):
        hidden = f"by {SELECTOR}"
    else:
        hidden = None if machine.usable([device]) else "integrated, beside a discrete GPU"
    seen = masked or device
    tiles = len(seen["tile_uuids"]) or 1
    return _row(seen["name"], device["address"], tiles, seen["memory"], seen["fp64"], hidden)


def _unlisted_row(machine: Machine, gpu: Gpu) -> _Row:
    memory = gpu.tiles * gpu.record.memory if gpu.record and gpu.record.memory else None
    return _row(gpu.model, gpu.address, gpu.tiles, memory, gpu.fp64, _why_unlisted(machine, gpu))


def _why_unlisted(machine: Machine, gpu: Gpu) -> str:
    if gpu.render_node is None:
        return f"bound to {gpu.driver}" if gpu.driver else "no kernel driver"
    if error := machine.node_errors[gpu.address]:
        return f"{gpu.render_node}: {error.strerror}"
    return "Level Zero does not list it"
