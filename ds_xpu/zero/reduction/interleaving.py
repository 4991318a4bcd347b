"""The order in which ZeRO-1 and ZeRO-2 hold a group's state while they train.

DeepSpeed gives each of N ranks one long partition of the flat group. A run of gradients then
belongs to one rank, and cannot be reduce-scattered. So each partition is cut into buckets, and
every rank holds one N-th of every bucket:

    DeepSpeed's order   rank 0: a0 a1 | b0 b1      rank 1: c0 c1 | d0 d1
    interleaved         rank 0: a0 c0 | b0 d0      rank 1: a1 c1 | b1 d1

The same exchange leads from either order to the other. A partition's short tail stays where it is.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_xpu.ops.optimizers.block_moments import BLOCK_SIZE
from ds_xpu.zero.wire.buckets import Cut
from ds_xpu.zero.wire.wire import Wire


class Span(NamedTuple):
    """A bucket's place. Row r has `width` elements, from `first + r * pitch` in the flat group."""

    first: int
    pitch: int
    width: int
    held_at: int  # where a rank holds its row

    def rows(self, flat: Tensor, ranks: int) -> Tensor:
        return flat.data[self.first :].as_strided((ranks, self.width), (self.pitch, 1))

    def row(self, flat: Tensor, rank: int) -> Tensor:
        return flat.data.narrow(0, self.first + rank * self.pitch, self.width)

    def held(self, partition: Tensor) -> Tensor:
        return partition.data[self.held_at : self.held_at + self.width]


class Interleaving:
    def __init__(self, partition: int, ranks: int, bucket: int) -> None:
        self._ranks, self._partition = ranks, partition
        unit = ranks * BLOCK_SIZE  # so that 8-bit moments move in whole blocks
        step, even = max(bucket // unit, 1) * unit, partition // unit * unit
        self._runs = [(start, min(step, even - start) // ranks) for start in range(0, even, step)]
        self.buckets = [
            Span(rank * partition + start, width, width, start + rank * width)
            for rank in range(ranks)
            for start, width in self._runs
        ]
        self.tail = Span(even, partition, partition - even, even)

    @property
    def spans(self) -> list[Span]:
        return [*self.buckets, self.tail] if self.tail.width else self.buckets

    def exchange(self, state: Tensor, wire: Wire) -> None:
        """`state` has a value for each element of the partition, or a row for each block."""
        ranks, per_row = self._ranks, 1 if len(state) == self._partition else BLOCK_SIZE
        for start, width in self._runs if ranks > 1 else ():
            run = state.data[start // per_row : (start + ranks * width) // per_row]
            words = run.view(-1).view(torch.int32).view(ranks, -1)
            # All-to-all is not to be trusted on Arc, so each rank sees every row and keeps one.
            for part in words.chunk(ranks, dim=1):
                ours = part.to(wire.device).reshape(-1)
                everyone = ours.new_empty(ranks, len(ours))
                wire.gather(start, [ours], [everyone])
                part.copy_(everyone.view(ranks, ranks, -1)[:, wire.rank])


def cuts(params: Sequence[Any], offsets: Sequence[int], start: int, stop: int) -> Iterator[Cut]:
    """What lies between two positions of a flat group."""
    index = max(bisect_right(offsets, start) - 1, 0)
    while start < stop:
        begins = offsets[index] if index < len(params) else stop
        if start < begins:
            yield Cut(None, 0, min(begins, stop) - start)
            start = begins
            continue
        end = min(begins + params[index].numel(), stop)
        if start < end:
            yield Cut(params[index], start - begins, end - begins)
        start, index = max(start, end), index + 1
