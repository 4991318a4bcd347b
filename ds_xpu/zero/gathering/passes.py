"""Follows the forward and backward passes, to have each block whole just while it is used.

Autograd runs a graph's nodes from the newest to the oldest. So when it reaches a module's output,
every module that ran later is finished: its gradients can be reduced and its weights released.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ds_xpu.zero.gathering.block import Block
from ds_xpu.zero.gathering.store import Store

_BACKWARD = "backward"


@dataclass(eq=False)
class Site:
    """A module that has hooks."""

    number: int
    blocks: list[Block]
    is_outer: bool  # other blocks run inside it
    keeps: bool = False  # its blocks stay from the forward pass to the backward pass


@dataclass(eq=False)
class _Frame:
    """One call of a block's module, or of an outer one, and all that it used."""

    site: Site
    parent: "_Frame | None"
    blocks: dict[Block, None] = field(default_factory=dict)


class Passes:
    def __init__(self, store: Store, block_of: Mapping[Any, Block], tied: set[Block]) -> None:
        """`tied` are the blocks that stay between the modules that share them."""
        self._store, self._block_of, self._tied = store, block_of, tied
        self.trained_in: dict[int, int] = {}  # how many parameters each block reduces
        self.defers_reductions = False
        self.reset()

    def reset(self) -> None:
        self._stack: list[_Frame] = []
        self._reached: _Frame | None = None
        # The blocks that the backward pass holds, and whether for an outer frame.
        self._active: dict[Block, bool] = {}
        self._arrived: dict[int, int] = {}  # by block, the gradients that are not yet reduced
        self._finished: set[Block] = set()
        self._expects_backward = False

    # The forward pass, also when a checkpoint repeats it.

    def enter(self, site: Site, module: Any) -> None:
        top = self._stack[-1] if self._stack else None
        frame = top if top and not top.site.is_outer else _Frame(site, top)
        self._stack.append(frame)
        if top is None:
            self._begin(site)
        for block in site.blocks:
            self._hold(frame, block)
        for param in getattr(module, "_external_params", {}).values():
            self.touch(param)

    def touch(self, param: Any) -> None:
        """Any module's code has looked up this parameter."""
        block = self._block_of.get(param)
        if block and self._stack:
            self._hold(self._stack[-1], block)

    def leave(self, output: Any) -> None:
        frame = self._stack.pop()
        for tensor in _tensors_in(output):
            self.touch(tensor)  # a module may return its parameter, for its caller to use
            self._watch(frame, tensor)
        if self._stack and self._stack[-1] is frame:
            return
        for block in frame.blocks:
            block.holders -= 1
            is_recomputed = self._store.schedule.current == _BACKWARD  # so its backward is next
            is_kept = block in self._tied or (frame.site.keeps and self._expects_backward)
            if not (is_recomputed or is_kept):
                self._store.let_go(block)
        if not self._stack and self._store.schedule.current != _BACKWARD:
            self._store.schedule.end()
            if not self._expects_backward:
                self._store.release_unheld()
            self._store.keep_for_later()

    def _begin(self, site: Site) -> None:
        if torch._C._current_graph_task_id() != -1:
            return self._begin_backward()
        self.end_backward()
        self._store.schedule.begin(site.number)
        self._expects_backward = torch.is_grad_enabled()
        self._store.use(self._store.persistent)

    def _hold(self, frame: _Frame, block: Block) -> None:
        if block not in frame.blocks:
            frame.blocks[block] = None
            block.holders += 1
        elif block.is_available:
            return
        self._store.use(block)
        block.is_saved |= torch.is_grad_enabled()

    def _watch(self, frame: _Frame, output: Tensor) -> None:
        base = output._base
        if base is not None and (block := self._block_of.get(base)):
            block.is_exposed = True  # a view of a weight, which must outlive its release
        # Changing a view in place takes its own node out of the graph, but not its base's.
        for node in output.grad_fn, None if base is None else base.grad_fn:
            if node is not None and frame.blocks:
                node.register_prehook(lambda _: self._reach(frame))

    # The backward pass.

    def _begin_backward(self) -> None:
        if self._store.schedule.current != _BACKWARD:
            self._store.schedule.begin(_BACKWARD)
            self._store.use(self._store.persistent)

    def _reach(self, frame: _Frame) -> None:
        if frame is self._reached:
            return
        self._begin_backward()
        self._reached, needed = frame, dict.fromkeys(frame.blocks, frame.site.is_outer)
        outer = frame.parent
        while outer:
            needed = dict.fromkeys(outer.blocks.keys() - self._finished, True) | needed
            outer = outer.parent
        for block, is_outer in list(self._active.items()):
            # An outer module's nodes lie between its blocks', so only its gradients show its end.
            is_over = self._is_complete(block) if is_outer else block not in needed
            if is_over and block not in frame.blocks:
                needed.pop(block, None)
                self._finish(block)
        for number in [each for each in self._arrived if self._is_due(each, needed)]:
            self._reduce(number)
        for block in sorted(needed, key=lambda each: each.number):
            block.holders += block not in self._active
            self._active[block] = self._active.get(block, False) or needed[block]
            self._store.use(block)

    def note_gradient(self, number: int) -> None:
        self._arrived[number] = self._arrived.get(number, 0) + 1

    def _is_complete(self, block: Block) -> bool:
        return self._arrived.get(block.number, 0) >= (self.trained_in.get(block.number) or 1)

    def _is_due(self, number: int, needed: Mapping[Block, bool]) -> bool:
        busy = (*needed, *self._active, self._store.persistent)
        return not self.defers_reductions and all(block.number != number for block in busy)

    def _finish(self, block: Block) -> None:
        is_complete = self._is_complete(block)
        if is_complete:
            self._finished.add(block)
        del self._active[block]
        block.holders -= 1
        if is_complete or block not in self._tied:
            self._store.let_go(block)

    def _reduce(self, number: int) -> None:
        del self._arrived[number]
        self._store.reduce(number)

    def end_backward(self, reducing: bool = False) -> None:
        if reducing:
            self._begin_backward()
        elif self._store.schedule.current != _BACKWARD:
            return
        for block in self._active:
            block.holders -= 1
        self._store.release_unheld()
        for number in list(self._arrived) if reducing else ():
            self._reduce(number)
        self._store.schedule.end()
        self._store.release_unheld()
        arrived = self._arrived
        self.reset()
        self._arrived = arrived


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(each)
    elif hasattr(value, "__dataclass_fields__"):
        yield from _tensors_in(vars(value))
    elif hasattr(value, "__dict__"):  # any other object may be large, or refer to itself
        yield from (each for each in vars(value).values() if isinstance(each, Tensor))
