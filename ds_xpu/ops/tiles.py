"""The launch plan of the optimizers: csrc/kernels/tiles.hpp, seen from the host."""

import struct
from array import array
from collections.abc import Sequence
from itertools import accumulate

import torch

from ds_xpu.runtime import kernels

_TILES = struct.Struct("7Q Q ii")
_TENSORS_IN_ROW = 4
_PACK_BYTES = 16
# Long enough to hide what a CPU pays for each work-group, short enough to share among its cores.
_SOLO_TILE = 16384
# Spreads the cost of finding a tile's row in the table.
_TABLE_PACKS_PER_ITEM = 4


class Tiles:
    """Keep this alive until its launches are queued, as it owns their table."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        sizes: Sequence[int],
        addresses: Sequence[int],
        seeds: Sequence[int] | None = None,
        packs_per_item: int = 1,
    ) -> None:
        geometry = kernels.geometry(device)
        self.items = geometry.items
        packs = self.items * max(packs_per_item, 1 if len(sizes) == 1 else _TABLE_PACKS_PER_ITEM)
        tile = _SOLO_TILE if geometry.solo else packs * _PACK_BYTES // dtype.itemsize
        *first_tiles, self.count = accumulate([-(-size // tile) for size in sizes], initial=0)

        rows = len(sizes)
        unused = [0] * (_TENSORS_IN_ROW * rows - len(addresses))
        columns = array("Q", [*first_tiles, *sizes, *(seeds or [0] * rows), *addresses, *unused])
        self._table = None if rows == 1 else _upload(columns, device)
        table_address = 0 if self._table is None else self._table.data_ptr()
        self._head = _TILES.pack(*columns[::rows], table_address, rows, tile)

    def launch(self, kernel: kernels.Kernel, rest: bytes, work_groups: int | None = None) -> None:
        """`rest` is what follows Tiles in the kernel's argument."""
        if self.count:
            kernel.launch(self._head + rest, work_groups or self.count, self.items)


def _upload(columns: "array[int]", device: torch.device) -> torch.Tensor:
    table = torch.frombuffer(columns, dtype=torch.int64)
    # Only a copy from pinned memory lets the host run ahead.
    return table if device.type == "cpu" else table.pin_memory().to(device, non_blocking=True)
