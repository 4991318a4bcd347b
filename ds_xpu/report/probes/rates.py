"""Time matrix products on device 0, and copies to it from the host."""

from collections.abc import Iterator
from functools import partial

import torch

from ds_xpu.commands.child import Facts
from ds_xpu.hardware import ram
from ds_xpu.report.selftest.timing import seconds
from ds_xpu.runtime.host_memory import host_empty, transfer

_COPIED, _ALLOCATED = 1 << 26, 1 << 30
_LONG_ENOUGH = 0.002  # seconds, beside which a launch does not count


def run(device_name: str) -> Iterator[Facts]:
    device = torch.device(device_name)
    yield {"step": "matrix products"}
    for size in (256, 1024, 4096, 8192):
        matrix = torch.randn(size, size, device=device).bfloat16()
        if (time := seconds(partial(torch.mm, matrix, matrix), device)) > _LONG_ENOUGH:
            break
    yield {"matmul": 2 * size**3 / time / 1e12, "step": "a copy from the host"}
    source = host_empty(_COPIED, torch.uint8, device, pinned=True).zero_()
    copy = partial(transfer, torch.empty_like(source, device=device), source)
    yield {"host": _COPIED / seconds(copy, device) / 1e9}
    if device.type == "xpu" and torch.xpu.device_count() > 1:
        free = ram.available()
        on_card = torch.ones(_ALLOCATED, dtype=torch.uint8, device=device)
        torch.xpu.synchronize(device)
        yield {"mirrored": round(min(max((free - ram.available()) / len(on_card), 0), 1), 1)}
