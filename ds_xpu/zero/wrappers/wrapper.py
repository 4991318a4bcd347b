"""What all our wrappers share. Each derives from this class first, and from DeepSpeed's second."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal, get_args

import torch
from torch import Tensor

from ds_xpu.optim import AdamW8bit
from ds_xpu.zero import upstream
from ds_xpu.zero.changes.accessors import Fragment, stock_fragments
from ds_xpu.zero.changes.edits import Edits
from ds_xpu.zero.changes.freezing import Freezing
from ds_xpu.zero.eight_bit.checkpoints import encode_loaded_values, keep_values_in_checkpoints
from ds_xpu.zero.route import Route
from ds_xpu.zero.step.readback import Readback

if TYPE_CHECKING:

    class _Base(upstream.AnyWrapper, upstream.Passes): ...

else:
    _Base = object

Part = Literal["masters", "moments", "gradients"]
PARTS: tuple[Part, ...] = get_args(Part)


class Wrapper(_Base):
    # Whether DeepSpeed's checkpoint tools and `safe_get_*` read this wrapper's moments.
    shows_moments = True

    def __init__(self, engine: Any, route: Route, *args: Any, **kwargs: Any) -> None:
        """The arguments after `route` are those of DeepSpeed's class."""
        # A proxy, so that dropping the engine frees its memory at once.
        self.engine, self.fused = weakref.proxy(engine), route.is_fused
        self.readback, self.edits = Readback(), Edits()
        self.freezing: Freezing  # made before DeepSpeed drops the frozen parameters
        self.is_retired = False  # a later engine has taken over its parameters
        self._last_backward: int | None = None  # the engine's count of micro steps at the time
        self._backward_task = -1  # autograd's number for the backward pass
        self.backward_is_unfinished = self._awaits_backward = self._zero_grad_is_a_habit = False
        self._scale_may_grow = self._is_stepping = False
        self.has_8_bit_moments = isinstance(engine.basic_optimizer, AdamW8bit)
        if self.has_8_bit_moments and kwargs.get("bf16_master_weights_and_gradients"):
            # Without this key, ZeRO takes bf16 masters to mean that its CPU Adam has the moments.
            kwargs["bf16_optimizer_states"] = True
        super().__init__(*args, **kwargs)
        if self.has_8_bit_moments and self.shows_moments:
            keep_values_in_checkpoints(self.optimizer)

    @classmethod
    def obstacle(cls, engine: Any) -> str | None:
        """Why this wrapper in particular cannot fuse the engine's step."""
        return None

    # The step.

    def step(self, closure: Any = None) -> Any:
        self._refuse_if_retired()
        if self.backward_is_unfinished:
            self.engine._backward_epilogue()
        self._last_backward = None
        self._awaits_backward = self._zero_grad_is_a_habit = False
        self.check_ranks()
        self.freezing.refuse_unfrozen(self.readback, (self.engine.seq_data_parallel_group,))
        self.edits.if_any(*self.watched_weights(), self.readback, self.adopt_edits)
        if not self.fused:
            self.readback.read()
        self.freezing.keep(self.weights_of)
        try:
            self._is_stepping = True
            result = self.fused_step() if self.fused else super().step(closure)
        finally:
            self._is_stepping = False
        if self._scale_may_grow:
            self._scale_may_grow = False
            super()._update_scale(False)  # type: ignore[misc]
        self.edits.remember(*self.watched_weights())
        self.restore_frozen()
        return result

    def fused_step(self) -> Any:
        """It must read `self.readback` before it changes a weight."""
        raise NotImplementedError

    def check_ranks(self) -> None:
        """Adds to `self.readback` what shows whether the ranks reduced the same gradients."""

    def _update_scale(self, has_overflow: bool = False) -> None:
        """DeepSpeed raises the loss scale before the update, and then divides by the new one."""
        if has_overflow:
            super()._update_scale(True)  # type: ignore[misc]
        else:
            self._scale_may_grow = True

    # The backward pass.

    @property
    def is_in_backward(self) -> bool:
        """Whether the running backward pass is this engine's, and so ends in its epilogue."""
        return self.backward_is_unfinished or self.engine._running_engine_backward

    @property
    def expects_backward(self) -> bool:
        return self._awaits_backward or self.is_in_backward

    def clear_backward_seen_flag(self) -> None:
        """The engine calls this before each of its forward passes."""
        self._awaits_backward |= torch.is_grad_enabled()
        super().clear_backward_seen_flag()

    def backward_prologue(self) -> None:
        """The engine calls this once for each forward pass that the loss comes from."""
        self._refuse_if_retired()
        task = torch._C._current_graph_task_id()
        if not self.backward_is_unfinished:
            super().clear_backward_seen_flag()  # or a second `loss.backward()` would never end
            self._backward_task = task
        elif task == self._backward_task:  # DeepSpeed would take this for a nested pass
            self._backward_active_depth -= 1
        self._last_backward, self.backward_is_unfinished = self.engine.micro_steps, True
        super().backward_prologue()

    def exit_backward(self) -> None:
        self._last_backward = self.engine.micro_steps
        self.backward_is_unfinished = self._awaits_backward = False
        self.freezing.note_backward()
        self._backward_active_depth = 0

    def _refuse_if_retired(self) -> None:
        if self.is_retired:
            raise RuntimeError(
                "A later deepspeed.initialize has taken over this engine's parameters. Use the "
                "engine that it returned, or give each engine parameters of its own."
            )

    # Batches that the script gives up.

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.discard_unless_summing()
        super().zero_grad(set_to_none)

    def discard_unless_summing(self) -> None:
        """Discards the gradients if `zero_grad` comes between a backward pass and its step.

        Many scripts call it after each micro batch out of habit, since ZeRO goes on summing.
        """
        engine = self.engine
        if self._last_backward != engine.micro_steps:
            return
        # A script that sets the boundaries itself need not call `step` between micro batches.
        self._zero_grad_is_a_habit |= self.sums_outlive_zero_grad and (
            engine._is_gradient_accumulation_boundary is False
            or not engine.managed_gradient_accumulation()
        )
        if self.backward_is_unfinished or not self._zero_grad_is_a_habit:
            self.discard_gradients()

    @property
    def sums_outlive_zero_grad(self) -> bool:
        """In stock DeepSpeed."""
        return self.engine.zero_optimization_partition_gradients()

    def discard_gradients(self) -> None:
        """All that was summed since the last update, also by a backward pass that failed."""
        self._last_backward = None
        self.backward_is_unfinished = self._awaits_backward = False
        super().zero_grad()
        self._backward_active_depth = 0
        super().clear_backward_seen_flag()

    # Weights that the script sets or freezes.

    def watched_weights(self) -> tuple[Iterable[Tensor], Sequence[Tensor]]:
        """The tensors whose version counters show an edit, and those to take a checksum of."""
        raise NotImplementedError

    def adopt_edits(self) -> None:
        raise NotImplementedError

    def adopt_edits_now(self) -> None:
        """Outside a step, before the masters are read. It needs no other rank."""
        if self._is_stepping:  # a hook asks, and the weights are behind the masters for now
            return

        def adopt() -> None:
            self.adopt_edits()
            self.edits.remember(*self.watched_weights())

        readback = Readback()
        self.edits.if_any(*self.watched_weights(), readback, adopt)
        readback.read()

    def weights_of(self, param: Any) -> Tensor:
        """What the update writes of this parameter."""
        return param.data

    def restore_frozen(self) -> None:
        if self.freezing.restore():
            self.edits.forget()  # so that the masters follow

    # Checkpoints and `safe_get_*`.

    def fragments(self, index: int, param: Any, part: Part) -> list[Fragment]:
        """What this rank holds of a parameter in group `index`."""
        return stock_fragments(param)

    def state_dict(self) -> Any:
        self._refuse_if_retired()
        self.adopt_edits_now()
        with torch.no_grad():  # or its slices of the masters could not be copied
            return super().state_dict()

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.discard_gradients()
        super().load_state_dict(*args, **kwargs)
        if self.has_8_bit_moments:
            encode_loaded_values(self.optimizer)
        self.show_masters()
        self.edits.forget()

    def show_masters(self) -> None:
        """Copies the loaded masters to the weights, which would otherwise be taken for edits."""


@contextmanager
def timed(timers: Any, name: str) -> Iterator[None]:
    """Keeps DeepSpeed's wall-clock breakdown filled in."""
    timers(name).start()
    try:
        yield
    finally:
        timers(name).stop()
