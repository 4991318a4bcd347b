"""The one place where ds_xpu enters DeepSpeed's engine: its choice of an optimizer wrapper.

This module loads while DeepSpeed or `ds_xpu.optim` may be half loaded, so it imports late.
"""

from functools import wraps
from typing import Any

from ds_xpu import versions
from ds_xpu.launch.rank import tell, warn_once_per_job
from ds_xpu.zero import ADAMW_8BIT, scope, stock_step_asked_for


def install(every_job: bool) -> None:
    import deepspeed
    from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
    from deepspeed.runtime.config import DEEPSPEED_OPTIMIZERS

    scope.every_job |= every_job
    if ADAMW_8BIT in DEEPSPEED_OPTIMIZERS:
        return
    stock = deepspeed.DeepSpeedEngine._configure_optimizer

    @wraps(stock)
    def configure(engine: Any, client_optimizer: Any, *args: Any, **kwargs: Any) -> None:
        _let_zero_accept_our_optimizers()
        if not versions.supports_deepspeed(deepspeed.__version__):
            _refuse_or_warn(engine, client_optimizer, deepspeed.__version__)
            return stock(engine, client_optimizer, *args, **kwargs)
        from ds_xpu.zero.construction import optimizer_for, our_wrappers, prepare_model

        prepare_model(engine)
        with our_wrappers(engine):
            stock(engine, optimizer_for(engine, client_optimizer), *args, **kwargs)

    stock_zero = deepspeed.DeepSpeedEngine._configure_zero_optimizer

    @wraps(stock_zero)
    def configure_zero(engine: Any, optimizer: Any) -> Any:
        if optimizer is not None or not scope.every_job:
            return stock_zero(engine, optimizer)
        from ds_xpu.zero.changes.earlier_engines import share_gathering
        from ds_xpu.zero.construction import prepare_model, refuse_nf4

        prepare_model(engine)
        wrapper = stock_zero(engine, optimizer)
        if not share_gathering(engine, wrapper):
            refuse_nf4(engine, "this engine has no optimizer")
            tell("DeepSpeed's own gathering is in use, since this engine has no optimizer.")
        return wrapper

    # A pipeline compares its wrapper's exact type, and would take ours for another kind.
    deepspeed.PipelineEngine.using_bf16_optimizer = property(
        lambda engine: isinstance(engine.optimizer, BF16_Optimizer), lambda engine, _: None
    )
    DEEPSPEED_OPTIMIZERS.append(ADAMW_8BIT)
    deepspeed.DeepSpeedEngine._configure_zero_optimizer = configure_zero
    deepspeed.DeepSpeedEngine._configure_optimizer = configure


def _let_zero_accept_our_optimizers() -> None:
    from deepspeed.runtime.zero.utils import ZERO_SUPPORTED_OPTIMIZERS

    from ds_xpu.optim import AdamW, AdamW8bit

    if AdamW not in ZERO_SUPPORTED_OPTIMIZERS:
        ZERO_SUPPORTED_OPTIMIZERS.extend([AdamW, AdamW8bit])


def _refuse_or_warn(engine: Any, client_optimizer: Any, version: str) -> None:
    """On a DeepSpeed that our wrappers were not tested on. This asks little of it."""
    from ds_xpu.optim import AdamW8bit

    cure = f"is not tested on DeepSpeed {version}. Run: {versions.install_command()}"
    by_name = client_optimizer is None and engine.optimizer_name() == ADAMW_8BIT
    if by_name or isinstance(client_optimizer, AdamW8bit):
        raise RuntimeError(f"AdamW8bit needs ds_xpu's optimizer step, which {cure}")
    if stock_step_asked_for() or not scope.every_job:
        return
    if engine.fp16_enabled() and not engine.zero_optimization():
        raise RuntimeError(f"fp16 without ZeRO hardly learns without ds_xpu's step, which {cure}")
    if getattr(engine, "bf16_master_weights_and_gradients", bool)():
        raise RuntimeError(f"bf16 masters hardly learn without ds_xpu's step, which {cure}")
    warn_once_per_job("DEEPSPEED", f"DeepSpeed's slower stock step is in use, since ours {cure}")
