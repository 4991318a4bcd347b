"""DeepSpeed's FusedAdam on many tensors, where its Python loop takes longer than our op."""

from functools import wraps
from typing import Any

from ds_xpu.patches import TESTED_DEEPSPEED, Patch


def _shorten_the_loop() -> None:
    from deepspeed.ops.adam import FusedAdam

    stock = FusedAdam.step

    @wraps(stock)
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        from ds_xpu.patches.fused_adam_loop.usual_step import took_usual_step

        if args or any(value is not None for value in kwargs.values()) or not took_usual_step(self):
            return stock(self, *args, **kwargs)
        return None

    FusedAdam.step = step


PATCH = Patch(
    name="fused_adam_loop",
    reason="FusedAdam.step sorts its tensors one by one, while the GPU waits.",
    tested=TESTED_DEEPSPEED,
    replaces={"deepspeed.ops.adam.fused_adam:FusedAdam.step": "e0e394ead37b"},
    apply=_shorten_the_loop,
)
