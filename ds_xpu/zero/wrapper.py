"""What all our wrappers share. Each derives from this class first, and from DeepSpeed's second."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ds_xpu.optim import AdamW8bit
from ds_xpu.zero import upstream
from ds_xpu.zero.eight_bit.checkpoints import encode_loaded_values, keep_values_in_checkpoints

if TYPE_CHECKING:
    _Base = upstream.AnyWrapper
else:
    _Base = object


class Wrapper(_Base):
    # Whether DeepSpeed's checkpoint tools and `safe_get_*` read this wrapper's moments.
    shows_moments = True

    def __init__(self, engine: Any, fused: bool, *args: Any, **kwargs: Any) -> None:
        """The arguments after `fused` are those of DeepSpeed's class."""
        # A proxy, so that dropping the engine frees its memory at once.
        self.engine, self.fused = weakref.proxy(engine), fused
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

    def step(self, closure: Any = None) -> Any:
        return self.fused_step() if self.fused else super().step(closure)

    def fused_step(self) -> Any:
        raise NotImplementedError

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super().load_state_dict(*args, **kwargs)
        if self.has_8_bit_moments:
            encode_loaded_values(self.optimizer)


@contextmanager
def timed(timers: Any, name: str) -> Iterator[None]:
    """Keeps DeepSpeed's wall-clock breakdown filled in."""
    timers(name).start()
    try:
        yield
    finally:
        timers(name).stop()
