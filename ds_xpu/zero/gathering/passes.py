"""Follows the forward and backward passes, to have each block whole just while it is used.

Autograd runs a graph's nodes from the newest to the oldest. So when it reaches a module's output,
every module that ran later is finished: its gradients can be reduced and its weights released.
Where that is wrong, as for a loss on the side, `saved_weights.py` fetches the block again.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from ds_xpu.zero.gathering.block import AVAILABLE, Block, is_held_by_script
from ds_xpu.zero.gathering.pool import BlockPool
from ds_xpu.zero.gathering.saved_weights import SavedWeights

# The engine's own backward pass reduces gradients. Any other, such as `autograd.grad` through
# `engine.module`, leaves them where autograd puts them.
_OWN_BACKWARD, _OTHER_BACKWARD = _BACKWARD = ("backward", "another backward")


class Owner(Protocol):
    """The wrapper."""

    @property
    def is_in_backward(self) -> bool: ...
    @property
    def expects_backward(self) -> bool: ...
    @property
    def defers_reductions(self) -> bool: ...


@dataclass(eq=False)
class Site:
    """A module that has hooks."""

    number: int
    blocks: list[Block]
    is_outer: bool  # other blocks run inside it
    partitioned: list[Any]  # the parameters inside it that do not persist
    keeps: bool = False  # its blocks stay from the forward pass to the backward pass
    backward_reads: bool = True  # its weights, which an embedding's backward pass does not


@dataclass(eq=False)
class _Frame:
    """One call of a block's module, or of an outer one, and all that it used."""

    site: Site
    parent: "_Frame | None"
    first_node: int
    is_recomputed: bool
    blocks: dict[Block, None] = field(default_factory=dict)
    # What its backward pass needs, and whether that is for a module around it.
    needs: dict[Block, bool] = field(default_factory=dict)
    has_hooks: bool = False


class Passes:
    def __init__(self, pool: BlockPool, block_of: Mapping[int, Block], tied: set[Block]) -> None:
        """`tied` are the blocks that stay between the modules that share them."""
        self._pool, self._block_of, self._tied = pool, block_of, tied
        self._saved = SavedWeights(block_of, self._fetch)
        self.owner: Owner  # the wrapper supplies it
        self.arrived: dict[int, None] = {}  # the blocks with gradients that are not yet reduced
        self._stack: list[tuple[Site, _Frame]] = []
        self._reached: _Frame | None = None
        self._active: dict[Block, bool] = {}  # what the backward pass holds, as in `_Frame.needs`
        self._shaped: list[Any] = []
        self._keeps = self._is_local = False

    # The forward pass, also when a checkpoint repeats it.

    def enter(self, site: Site, module: Any) -> None:
        top = self._stack[-1][1] if self._stack else None
        in_backward = torch._C._current_graph_task_id() != -1
        if top and not top.site.is_outer:
            frame = top
        else:
            frame = _Frame(site, top, torch.autograd._get_sequence_nr(), in_backward)
            frame.has_hooks = self._saved.begin()
        self._stack.append((site, frame))
        if top is None:
            self._begin_backward() if in_backward else self._begin_forward(site)
        for block in site.blocks:
            if block not in frame.blocks:
                self._hold(frame, block)
        for param in vars(module).get("_external_params", {}).values():
            self.touch(param)

    def is_inside_a_layer(self, site: Site) -> bool:
        """Whether another module's frame, or the backward pass, holds what this one looks up."""
        if not self._stack:
            in_backward = torch._C._current_graph_task_id() != -1 and bool(self._active)
            return in_backward and all(block in self._active for block in site.blocks)
        top, frame = self._stack[-1]
        return top is not site and not frame.site.is_outer

    def touch(self, param: Any) -> None:
        """Any code has looked up this parameter."""
        block = self._block_of.get(id(param))
        if block is None:
            return
        if self._stack:
            frame = self._stack[-1][1]
            if param.ds_status is not AVAILABLE or not (
                block in frame.blocks or block is self._pool.persistent
            ):
                self._hold(frame, block)
        elif self._pool.schedule.current in _BACKWARD and torch._C._current_graph_task_id() != -1:
            is_held = block in self._active or block is self._pool.persistent
            if param.ds_status is not AVAILABLE or not is_held:
                self._fetch(block)

    def leave(self, site: Site, output: Any) -> None:
        if not self._stack or self._stack[-1][0] is not site:  # a hook before ours has raised
            return
        frame = self._stack.pop()[1]
        for tensor in (output,) if type(output) is Tensor else _tensors_in(output):
            self.touch(tensor)  # a module may return its parameter, for its caller to use
            self._watch(frame, tensor)
        if not self._stack or self._stack[-1][1] is not frame:
            self._close(frame)

    def _begin_forward(self, site: Site) -> None:
        self.end_backward()
        # With nothing to gather, one rank may run the module alone, as in stock DeepSpeed.
        self._is_local = all(map(is_held_by_script, site.partitioned))
        self._keeps = torch.is_grad_enabled()
        self._pool.begin(site.number, self._is_local)

    def _hold(self, frame: _Frame, block: Block) -> None:
        if block not in frame.blocks:
            frame.blocks[block] = None
            block.holders += 1
        self._pool.use(block)

    def _watch(self, frame: _Frame, output: Any) -> None:
        # Changing a view in place takes its own node out of the graph, but not its base's.
        for node in output.grad_fn, None if output._base is None else output._base.grad_fn:
            # A tensor that is only passed on tells nothing about this module.
            if node and node._sequence_nr() >= frame.first_node and self not in node.metadata:
                node.metadata[self] = None
                node.register_prehook(partial(self._reach, frame))

    def _close(self, frame: _Frame) -> None:
        if frame.has_hooks:
            self._saved.end()
        outer = frame.parent
        while outer:
            frame.needs |= dict.fromkeys(outer.blocks, True)
            outer = outer.parent
        if frame.site.backward_reads:
            frame.needs = dict.fromkeys(frame.blocks, frame.site.is_outer) | frame.needs
        in_backward = self._pool.schedule.current in _BACKWARD  # so these are wanted again next
        for block in frame.blocks:
            block.holders -= 1
            if not (in_backward or block in self._tied or (frame.site.keeps and self._keeps)):
                self._pool.let_go(block)
        if not self._stack and not in_backward:
            self._drop_active()  # the forward pass may have had a backward pass inside it
            self._pool.schedule.end()
            if not self._keeps:
                self._pool.release_unheld()

    # The backward pass.

    def note_gradient(self, number: int, param: Any, grad: Tensor | None) -> None:
        """Called before autograd adds `grad` to the parameter, whose shape it then reads."""
        self.arrived[number] = None
        if param.ds_status is AVAILABLE or grad is None:
            return
        if len(param._backward_hooks) > 1 or param._post_accumulate_grad_hooks:
            return self._fetch(self._block_of[id(param)])  # the script's hooks may read it
        param.data = param.data.new_full((), torch.nan).expand(param.ds_shape)
        self._shaped.append(param)

    def end_backward(self, reducing: bool = False) -> None:
        if reducing and self._pool.schedule.current != _OWN_BACKWARD:
            self._pool.begin(_OWN_BACKWARD, is_local=False)
        if self._pool.schedule.current in _BACKWARD:
            self._drop_active()
            self._pool.release_unheld()
            for number in list(self.arrived) if reducing else ():
                self._pool.reduce(number)
            self._pool.schedule.end()
            self._pool.release_unheld()

    def abandon(self) -> None:
        """Ends whichever pass is open. The other ranks may have gone on to its end."""
        while self._stack:
            frame = self._stack.pop()[1]
            if frame.has_hooks:
                frame.has_hooks = False
                self._saved.end()
        self._drop_active()
        self._pool.schedule.end()

    def _begin_backward(self) -> None:
        """A backward pass inside a forward pass is part of that."""
        current, is_own = self._pool.schedule.current, self.owner.expects_backward
        if current is None or (current == _OTHER_BACKWARD and is_own):
            kind = _OWN_BACKWARD if is_own else _OTHER_BACKWARD
            self._pool.begin(kind, self._is_local and not is_own)
            torch.autograd.Variable._execution_engine.queue_callback(self._after_autograd)

    def _after_autograd(self) -> None:
        if not self.owner.is_in_backward:  # or else the engine will end the pass
            self.end_backward()

    def _reach(self, frame: _Frame, _grads: Any) -> None:
        if frame is self._reached:
            return
        self._begin_backward()
        self._reached = frame
        for block, is_outer in list(self._active.items()):
            # A recomputed module does not know the modules around it.
            if block not in frame.needs and not (is_outer and frame.is_recomputed):
                self._finish(block)
        if self._pool.schedule.current == _OWN_BACKWARD and not self.owner.defers_reductions:
            busy = {each.number for each in (*frame.needs, *self._active, self._pool.persistent)}
            for number in [each for each in self.arrived if each not in busy]:
                self._pool.reduce(number)
        for block, is_outer in frame.needs.items():
            self._activate(block, is_outer)

    def _fetch(self, block: Block) -> None:
        if torch._C._current_graph_task_id() != -1:
            self._begin_backward()
        elif self._pool.schedule.current is None:  # the script reads a node's saved tensor
            self._pool.begin(_OTHER_BACKWARD, is_local=True)
            self._pool.use(block)
            return self._pool.schedule.end()
        self._activate(block, is_outer=False)

    def _activate(self, block: Block, is_outer: bool) -> None:
        block.holders += block not in self._active
        self._active[block] = self._active.get(block, False) or is_outer
        self._pool.use(block)

    def _finish(self, block: Block) -> None:
        del self._active[block]
        block.holders -= 1
        if block not in self._tied:
            self._pool.let_go(block)

    def _drop_active(self) -> None:
        for block in list(self._active):
            self._finish(block)
        for param in self._shaped:
            if param.ds_status is not AVAILABLE:
                self._block_of[id(param)].hide(param)
        self._reached, self._shaped = None, []


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(each)
    elif hasattr(value, "__dataclass_fields__") and hasattr(value, "__dict__"):
        yield from _tensors_in(vars(value))
    elif hasattr(value, "__dict__"):  # any other object may be large, or refer to itself
        yield from (each for each in vars(value).values() if isinstance(each, Tensor))
