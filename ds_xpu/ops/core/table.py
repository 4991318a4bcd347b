"""Cuts a list of tensors into chunks: table.hpp, seen from the host."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy
import torch

from ds_xpu.runtime import kernels
from ds_xpu.runtime.declarations import declared

_CPP = declared("table.hpp")
Table: Any = _CPP.Table

# Long enough to hide what a CPU pays for each work-group, short enough to share among its cores.
_CPU_CHUNK = 16384


class Chunks(NamedTuple):
    """A launch's geometry and its table of tensors. A single tensor travels as `lone` instead."""

    table: Table
    lone: Any
    work_groups: int
    items: int

    def launch(self, kernel: kernels.Kernel, arguments: Any) -> None:
        if self.work_groups:
            kernel.launch(arguments, self.work_groups, self.items)


def chunk_size(device: torch.device, dtype: torch.dtype, packs_per_item: int) -> int:
    geometry = kernels.geometry(device)
    if geometry.cpu_layout:
        return _CPU_CHUNK
    return geometry.items * packs_per_item * _CPP.PACK_BYTES // dtype.itemsize


def plan_lone(device: torch.device, chunk: int, size: int, row: Any) -> Chunks:
    return Chunks(Table(None, size, 1, chunk), row, -(-size // chunk), _items(device))


def plan_table(device: torch.device, chunk: int, sizes: Sequence[int], columns: Any) -> Chunks:
    """`columns` is the kernel's `Row`, with a sequence of numbers in place of each field."""
    first_row = columns._make(int(column[0]) for column in columns)
    if len(sizes) == 1:
        return plan_lone(device, chunk, int(sizes[0]), first_row)
    lengths = numpy.array(sizes, dtype=numpy.uint64)
    counts = (lengths + (chunk - 1)) // chunk
    ends = counts.cumsum()
    rows = numpy.array(columns, dtype=numpy.uint64).T
    cells = upload(device, (ends - counts).tobytes() + lengths.tobytes() + rows.tobytes())
    return Chunks(Table(cells, 0, len(sizes), chunk), first_row, int(ends[-1]), _items(device))


def current_stream(device: torch.device) -> Hashable:
    return torch.get_device_module(device).current_stream(device)


def upload(device: torch.device, cells: bytes) -> torch.Tensor:
    """For use on the current stream, which orders the copy, the use and the memory's reuse."""
    return _upload(device, current_stream(device), cells)


# Tensors mostly come back to the same addresses, step after step.
@lru_cache(maxsize=64)
def _upload(device: torch.device, _stream: Hashable, cells: bytes) -> torch.Tensor:
    table = torch.frombuffer(bytearray(cells), dtype=torch.int64)
    # Only a copy from pinned memory lets the host run ahead.
    return table if device.type == "cpu" else table.pin_memory().to(device, non_blocking=True)


def _items(device: torch.device) -> int:
    return kernels.geometry(device).items
