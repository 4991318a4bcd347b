"""A batch that the script gives up, as after running out of memory, leaves nothing behind."""

from functools import wraps
from typing import Any

from ds_xpu.patches import Patch


def _wrap_engine() -> None:
    from deepspeed import DeepSpeedEngine

    stock_backward, stock_zero_grad = DeepSpeedEngine.backward, DeepSpeedEngine.zero_grad

    @wraps(stock_backward)
    def backward(engine: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return stock_backward(engine, *args, **kwargs)
        except BaseException:
            # A timer that is still running would refuse to start for the next batch.
            for name in engine.engine_timers.active_timers():
                engine.timers(name).reset()
            # This pass's part cannot be told from the sum of the micro batches before it.
            if getattr(engine.optimizer, "backward_is_unfinished", False):
                engine.optimizer.discard_gradients()
            raise

    @wraps(stock_zero_grad)
    def zero_grad(engine: Any) -> None:
        stock_zero_grad(engine)
        if hasattr(engine.optimizer, "discard_unless_summing"):
            engine.optimizer.discard_unless_summing()

    DeepSpeedEngine.backward, DeepSpeedEngine.zero_grad = backward, zero_grad


PATCH = Patch(
    name="discarded_gradients",
    reason="ZeRO keeps the gradients of a failed or discarded batch, and trains on them.",
    replaces=("deepspeed:DeepSpeedEngine.backward", "deepspeed:DeepSpeedEngine.zero_grad"),
    apply=_wrap_engine,
)
