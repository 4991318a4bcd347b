"""What all our wrappers share. Each derives from this class first, and from DeepSpeed's second."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal, get_args

from torch import Tensor

from ds_xpu.optim import AdamW8bit
from ds_xpu.zero import upstream
from ds_xpu.zero.edits import Edits
from ds_xpu.zero.eight_bit.checkpoints import encode_loaded_values, keep_values_in_checkpoints
from ds_xpu.zero.step.readings import Readings

if TYPE_CHECKING:

    class _Base(upstream.AnyWrapper, upstream.Passes): ...

else:
    _Base = object

Part = Literal["masters", "moments", "gradients"]
PARTS: tuple[Part, ...] = get_args(Part)


class Wrapper(_Base):
    # Whether DeepSpeed's checkpoint tools and `safe_get_*` read this wrapper's moments.
    shows_moments = True

    def __init__(self, engine: Any, fused: bool, *args: Any, **kwargs: Any) -> None:
        """The arguments after `fused` are those of DeepSpeed's class."""
        # A proxy, so that dropping the engine frees its memory at once.
        self.engine, self.fused = weakref.proxy(engine), fused
        self.readings, self.edits = Readings(), Edits()
        self._last_backward: int | None = None  # the engine's count of micro steps at the time
        self.backward_is_unfinished = self._scale_may_grow = self._is_stepping = False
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
        self._last_backward = None
        self.check_ranks()
        self.edits.if_any(*self.watched_weights(), self.readings, self.adopt_edits)
        if not self.fused:
            self.readings.read()
        try:
            self._is_stepping = True
            result = self.fused_step() if self.fused else super().step(closure)
        finally:
            self._is_stepping = False
        if self._scale_may_grow:
            self._scale_may_grow = False
            super()._update_scale(False)  # type: ignore[misc]
        self.edits.remember(*self.watched_weights())
        return result

    def fused_step(self) -> Any:
        """It must read `self.readings` before it changes a weight."""
        raise NotImplementedError

    def check_ranks(self) -> None:
        """Adds to `self.readings` what shows whether the ranks reduced the same gradients."""

    def _update_scale(self, has_overflow: bool = False) -> None:
        """DeepSpeed raises the loss scale before the update, and then divides by the new one."""
        if has_overflow:
            super()._update_scale(True)  # type: ignore[misc]
        else:
            self._scale_may_grow = True

    # Batches that the script gives up.

    def backward_prologue(self) -> None:
        self._last_backward, self.backward_is_unfinished = self.engine.micro_steps, True
        super().backward_prologue()

    def exit_backward(self) -> None:
        self.backward_is_unfinished = False
        super().exit_backward()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.discard_unless_stepped()
        super().zero_grad(set_to_none)

    def discard_unless_stepped(self) -> None:
        """Many scripts call `zero_grad` after each micro step too, and mean to go on summing."""
        if self._last_backward == self.engine.micro_steps:
            self.discard_gradients()

    def discard_gradients(self) -> None:
        """All that was summed since the last update, also by a backward pass that failed."""
        self._last_backward, self.backward_is_unfinished = None, False
        super().zero_grad()
        self._backward_active_depth = 0
        self.clear_backward_seen_flag()

    # Weights that the script sets.

    def watched_weights(self) -> tuple[Iterable[Tensor], Sequence[Tensor]]:
        """The tensors whose version counters show an edit, and those to take a sample of."""
        raise NotImplementedError

    def adopt_edits(self) -> None:
        raise NotImplementedError

    # Checkpoints and `safe_get_*`.

    def settle(self, parts: Iterable[Part] = PARTS) -> None:
        """Makes these what DeepSpeed's own code takes them for. Every rank must call it."""
        # When a hook asks, the weights are behind the masters for now.
        if self._is_stepping or "masters" not in parts:
            return
        readings = Readings()
        self.edits.if_any(*self.watched_weights(), readings, self.adopt_edits)
        readings.read()
        self.edits.remember(*self.watched_weights())

    def state_dict(self) -> Any:
        self.settle(["masters", "moments"])
        return super().state_dict()

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self.discard_gradients()
        super().load_state_dict(*args, **kwargs)
        if self.has_8_bit_moments:
            encode_loaded_values(self.optimizer)
        self.show_masters()
        self.edits.forget()

    def show_masters(self) -> None:
        """Gives the model the loaded masters, or its own weights would pass for edits."""


@contextmanager
def timed(timers: Any, name: str) -> Iterator[None]:
    """Keeps DeepSpeed's wall-clock breakdown filled in."""
    timers(name).start()
    try:
        yield
    finally:
        timers(name).stop()
