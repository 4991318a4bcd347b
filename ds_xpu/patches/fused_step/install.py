"""Gives each new engine the fused step, or says why it keeps the stock one.

Methods are replaced on the engine's own wrapper. DeepSpeed compares wrappers' exact types, and a
second engine in the process may need the stock step.
"""

from functools import wraps
from types import MethodType
from typing import Any

from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from ds_xpu import settings
from ds_xpu.patches.frame import registry
from ds_xpu.patches.fused_step import SWITCH, bf16, fp16, zero12
from ds_xpu.patches.fused_step.backward import Backward
from ds_xpu.patches.fused_step.choice import has_bf16_masters, why_stock_for
from ds_xpu.patches.fused_step.notices import tell, tell_once
from ds_xpu.patches.fused_step.offload import spare_fp64_copies
from ds_xpu.patches.fused_step.rules import OUR_OPTIMIZERS
from ds_xpu.patches.fused_step.shared_masters import SharedMasters
from ds_xpu.patches.fused_step.shared_weights import copies_lie_apart
from ds_xpu.patches.fused_step.zero3 import Zero3Step

_STEPS = {
    DeepSpeedZeroOptimizer: zero12.step,
    BF16_Optimizer: bf16.step,
    FP16_Optimizer: fp16.step_flat,
    FP16_UnfusedOptimizer: fp16.step_each,
}


def install() -> None:
    stock = DeepSpeedEngine._configure_optimizer

    @wraps(stock)
    def configure(engine: Any, *args: Any, **kwargs: Any) -> None:
        stock(engine, *args, **kwargs)
        if reason := why_stock_for(engine):
            _keep_stock(engine, reason)
        else:
            _fuse(engine)

    DeepSpeedEngine._configure_optimizer = configure


def _fuse(engine: Any) -> None:
    wrapper = engine.optimizer
    if type(wrapper) is DeepSpeedZeroOptimizer_Stage3:
        Zero3Step(wrapper)
    else:
        wrapper.step = MethodType(_STEPS[type(wrapper)], wrapper)
    if type(wrapper) is DeepSpeedZeroOptimizer:
        Backward(wrapper)
        SharedMasters(wrapper)

    job = f"{type(engine.basic_optimizer).__name__} at ZeRO-{engine.zero_optimization_stage():d}"
    rounding = ", and rounds the bf16 masters stochastically" if has_bf16_masters(wrapper) else ""
    tell(f"the fused optimizer step is in use, since it serves {job}{rounding}.")


def _keep_stock(engine: Any, reason: str) -> None:
    tell(f"DeepSpeed's stock optimizer step is in use, not the fused one, since {reason}.")
    if registry.is_applied("fused_step") and settings.flag(SWITCH, default=True):
        spare_fp64_copies(engine.optimizer)
    if has_bf16_masters(engine.optimizer):
        _check_rounding(engine)


def _check_rounding(engine: Any) -> None:
    cure = "Remove bf16_master_weights_and_grads from the config"
    if not isinstance(engine.basic_optimizer, OUR_OPTIMIZERS):
        tell_once(
            "the stock step rounds bf16 masters to nearest, which drops every update under about "
            f"0.3% of its weight, so the model may hardly learn. {cure}, or let the fused step "
            "serve."
        )
    elif copies_lie_apart(engine):
        raise ValueError(
            f"ds_xpu's {type(engine.basic_optimizer).__name__} rounds bf16 masters at random, so "
            f"the copies of a weight that model-parallel ranks share would drift apart. {cure}."
        )
