"""The launch plan of the optimizers: csrc/kernels/tiles.hpp, seen from the host."""

import struct
from array import array
from collections.abc import Hashable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch

from ds_xpu.runtime import kernels

_TILES = struct.Struct("7Q Q ii")
_COLUMNS = 7
_PACK_BYTES = 16
# Long enough to hide what a CPU pays for each work-group, short enough to share among its cores.
_SOLO_TILE = 16384
# Spreads the cost of finding a tile's row in the table.
_TABLE_PACKS_PER_ITEM = 4


class Tiles(NamedTuple):
    head: bytes  # the struct that starts each kernel's argument
    work_groups: int
    items: int
    table: torch.Tensor | None  # owns the memory that `head` points to

    def launch(self, kernel: kernels.Kernel, rest: bytes, work_groups: int | None = None) -> None:
        if self.work_groups:
            kernel.launch(self.head + rest, work_groups or self.work_groups, self.items)


def plan_tiles(
    param: torch.Tensor,
    sizes: Sequence[int],
    addresses: Sequence[int],
    seeds: Sequence[int] | None = None,
    packs_per_item: int = 1,
) -> Tiles:
    """`addresses` are those of all parameters, then of all gradients, and so on."""
    geometry = kernels.geometry(param.device)
    if len(sizes) > 1:
        packs_per_item = max(packs_per_item, _TABLE_PACKS_PER_ITEM)
    tile = geometry.items * packs_per_item * _PACK_BYTES // param.itemsize
    stream = torch.get_device_module(param.device).current_stream(param.device)
    columns = (*sizes, *(seeds or [0] * len(sizes)), *addresses)
    return _plan(param.device, stream, _SOLO_TILE if geometry.solo else tile, len(sizes), columns)


# Tensors seldom move between steps, so a table is mostly uploaded once. It belongs to one stream,
# whose order is what keeps its upload before its use, and its use before its memory's reuse.
@lru_cache(maxsize=32)
def _plan(
    device: torch.device, _stream: Hashable, tile: int, rows: int, columns: tuple[int, ...]
) -> Tiles:
    *first_tiles, count = accumulate([-(-size // tile) for size in columns[:rows]], initial=0)
    cells = array("Q", [*first_tiles, *columns])
    cells.extend([0] * (_COLUMNS * rows - len(cells)))
    table = None if rows == 1 else _upload(cells, device)
    head = _TILES.pack(*cells[::rows], 0 if table is None else table.data_ptr(), rows, tile)
    return Tiles(head, count, kernels.geometry(device).items, table)


def _upload(cells: "array[int]", device: torch.device) -> torch.Tensor:
    table = torch.frombuffer(cells, dtype=torch.int64)
    # Only a copy from pinned memory lets the host run ahead.
    return table if device.type == "cpu" else table.pin_memory().to(device, non_blocking=True)
