"""A model's blocks, and the collectives that gather their weights and reduce their gradients."""

from collections.abc import Callable, Hashable
from typing import Any

from ds_xpu.zero.gathering.block import Block
from ds_xpu.zero.gathering.limits import Limits
from ds_xpu.zero.gathering.schedule import Schedule
from ds_xpu.zero.wire.wire import Wire


class BlockPool:
    """Request 2n gathers block n, and request 2n + 1 reduces its gradients."""

    def __init__(self, blocks: list[Block], persistent: Block, wire: Wire, limits: Limits) -> None:
        self._blocks, self.persistent, self._wire, self._limits = blocks, persistent, wire, limits
        self.request_count = 2 * len(blocks)
        self.schedule = Schedule(wire, self)
        self.reduce_block: Callable[[int], None]  # the wrapper supplies it
        self.is_outdated = False  # a rank has set its partition of a persistent weight

    def begin(self, key: Hashable, is_local: bool) -> None:
        """Begins a pass. A local one communicates only if it finds a weight missing."""
        self.schedule.begin(key, is_local)
        if not self.persistent.is_available or (self.is_outdated and not is_local):
            self.is_outdated = False
            self.persistent.keep_edits()
            self.persistent.release()
        self.use(self.persistent)

    def use(self, block: Block) -> None:
        if block.is_ahead:
            self.schedule.request(2 * block.number)
        if block.is_available:
            return
        if block.is_stale:
            block.release()
        if not block.is_filled:
            self.schedule.request(2 * block.number)
        block.show()

    def let_go(self, block: Block) -> None:
        if not (block.holders or block.is_ahead or block is self.persistent):
            block.keep_edits()
            block.release()

    def reduce(self, number: int) -> None:
        self.schedule.request(2 * number + 1)

    def keep_edits(self) -> None:
        for block in self._blocks:
            block.keep_edits()

    def release_all(self) -> None:
        for block in self._blocks:
            block.holders, block.is_ahead = 0, False
            block.release()

    def release_unheld(self) -> None:
        for block in self._blocks:
            if block.is_filled:
                self.let_go(block)

    # For the schedule.

    def is_fetch(self, request: int) -> bool:
        return request % 2 == 0

    def may_prefetch(self, now: int, later: int) -> bool:
        return self._limits.may_prefetch(self._blocks[now // 2].size, self._blocks[later // 2].size)

    def perform(self, request: int, early: bool) -> None:
        block = self._blocks[request // 2]
        if not self.is_fetch(request):
            return self.reduce_block(block.number)
        block.is_ahead = early
        block.fill(self._wire.quantizes_weights and block is not self.persistent)

    def conclude(self, request: int, was_needed: bool) -> None:
        if self.is_fetch(request):
            block: Any = self._blocks[request // 2]
            block.is_ahead = False
            if not was_needed:
                self.let_go(block)
