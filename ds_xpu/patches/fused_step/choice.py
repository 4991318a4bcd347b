"""Whether the fused step can serve a job, and if not, why. Every rank must answer alike."""

from typing import Any

import torch
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from ds_xpu import settings
from ds_xpu.ops.checks import FLOAT_NAMES
from ds_xpu.patches.frame import registry
from ds_xpu.patches.fused_step import SWITCH
from ds_xpu.patches.fused_step.rules import RULES, is_torchs, unserved_option
from ds_xpu.patches.fused_step.shared_weights import copies_lie_apart

_WRAPPERS = (
    DeepSpeedZeroOptimizer,
    DeepSpeedZeroOptimizer_Stage3,
    BF16_Optimizer,
    FP16_Optimizer,
    FP16_UnfusedOptimizer,
)
_OPTIMIZER_NAMES = ("adam", "adamw", "lion", "adamw8bit")


def why_stock(config: Any) -> str | None:
    """For a DeepSpeedConfig alone, whose script gives no optimizer and no model parallelism."""
    name = config.optimizer_name or "the script's optimizer"
    params = config.optimizer_params or {}
    if obstacle := _config_obstacle(config):
        return obstacle
    if name.lower() not in _OPTIMIZER_NAMES:
        return _other_optimizer(name)
    return _option_obstacle([params]) if params.get("torch_adam") else None


def why_stock_for(engine: Any) -> str | None:
    wrapper, optimizer = engine.optimizer, engine.basic_optimizer
    kind = type(optimizer)
    if obstacle := _config_obstacle(engine._config):
        return obstacle
    if kind not in RULES:
        package = "torch.optim." if kind.__module__.startswith("torch.") else ""
        return _other_optimizer(package + kind.__name__)
    if is_torchs(optimizer) and (obstacle := _option_obstacle(optimizer.param_groups)):
        return obstacle
    if any(p.requires_grad and p.dtype not in FLOAT_NAMES for p in engine.module.parameters()):
        return "the kernels train only fp32, bf16 and fp16 parameters"
    if type(wrapper) not in _WRAPPERS:
        return f"{type(wrapper).__name__} has a step of its own"
    if getattr(wrapper, "autoep_folding_spec", None) is not None:
        return "experts are folded over tensor-parallel ranks"
    if type(wrapper) is FP16_UnfusedOptimizer:
        if engine.mpu is not None or engine.has_moe_layers:
            return f"at ZeRO-0, {kind.__name__} is fused only without model or expert parallelism"
        if not all(master.is_contiguous() for group in wrapper.fp32_groups for master in group):
            return f"at ZeRO-0, {kind.__name__} is fused only for contiguous parameters"
    if has_bf16_masters(wrapper) and copies_lie_apart(engine):
        return "random rounding would part the copies of a weight that model-parallel ranks share"
    return None


def has_bf16_masters(wrapper: Any) -> bool:
    return getattr(wrapper, "bf16_master_weights_and_gradients", False)


def _config_obstacle(config: Any) -> str | None:
    if not settings.flag(SWITCH, default=True):
        return f"{SWITCH} is off"
    if not registry.is_applied("fused_step"):
        return "the patch fused_step is not applied"
    zero = config.zero_config
    offloads = {"offload_optimizer": zero.offload_optimizer}
    if zero.stage == 3:  # the other stages ignore this key
        offloads["offload_param"] = zero.offload_param
    for key, offload in offloads.items():
        if zero.stage and offload is not None and offload.device != "none":
            return f"{key} is on"
    if config.torch_autocast_enabled and config.torch_autocast_dtype == torch.float16:
        return "torch's GradScaler runs the step under fp16 autocast"
    if not (zero.stage or config.bfloat16_config.enabled or config.float16_config.enabled):
        return "fp32 without ZeRO has no casts or copies to fuse"
    if config.optimizer_legacy_fusion and not zero.stage:
        return "legacy_fusion is on"
    return None


def _option_obstacle(groups: list[dict[str, Any]]) -> str | None:
    option = unserved_option(groups)
    return option and f"the optimizer has {option}=True"


def _other_optimizer(name: str) -> str:
    return f"it fuses the Adam, AdamW and Lion of DeepSpeed, torch and ds_xpu, not {name}"
