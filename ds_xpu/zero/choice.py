"""Whether a job gets the fused step, the stock one or a refusal. Every rank must answer alike."""

from typing import Any

import torch

from ds_xpu.launch.rank import tell
from ds_xpu.ops.core.checks import FLOAT_NAMES
from ds_xpu.optim import AdamW8bit
from ds_xpu.zero import ADAMW_8BIT, SWITCH, offloads, routes, scope, stock_step_asked_for
from ds_xpu.zero.shared_weights import copies_lie_apart, is_tensor_parallel, ties_stages
from ds_xpu.zero.step.rules import FUSED_NAMES, OUR_OPTIMIZERS, RULES, is_torchs, unserved_option

NO_BF16_MASTERS = "Remove bf16_master_weights_and_grads from the config"
ROUNDS_TO_NEAREST = (
    "the stock step rounds bf16 masters to nearest, which drops every update under about 0.3% of "
    "its weight, so the model may hardly learn"
)


def decide(engine: Any, wrapper: Any) -> bool:
    """Whether the step is fused. `wrapper` is our class, or None if the engine has none of ours."""
    optimizer = engine.basic_optimizer
    if isinstance(optimizer, AdamW8bit):
        check_8_bits(engine)
    if reason := _why_stock_for(engine, wrapper):
        tell(f"DeepSpeed's stock optimizer step is in use, not the fused one, since {reason}.")
        if _has_bf16_masters(engine):
            _check_rounding(engine, reason)
        return False
    job = f"{type(optimizer).__name__} at ZeRO-{engine.zero_optimization_stage():d}"
    rounding = ", and rounds the bf16 masters stochastically" if _has_bf16_masters(engine) else ""
    tell(f"the fused optimizer step is in use, since it serves {job}{rounding}.")
    return True


def why_stock(config: Any) -> str | None:
    """For a DeepSpeedConfig alone, whose script gives no optimizer and no model parallelism."""
    name = config.optimizer_name or "the script's optimizer"
    params = config.optimizer_params or {}
    if obstacle := _config_obstacle(config):
        return obstacle
    if name.lower() not in FUSED_NAMES:
        return _other_optimizer(name)
    return _option_obstacle([params]) if params.get("torch_adam") else None


def why_not_streamed(engine: Any) -> str | None:
    """For a job that offloads, whatever its optimizer."""
    return _config_obstacle(engine._config) or routes.obstacle(engine, fused=True)


def check_8_bits(engine: Any) -> None:
    if obstacle := _8_bit_obstacle(engine):
        raise ValueError(f'AdamW8bit cannot {obstacle}, or use "type": "AdamW".')


def _why_stock_for(engine: Any, wrapper: Any) -> str | None:
    optimizer = engine.basic_optimizer
    kind = type(optimizer)
    if obstacle := _config_obstacle(engine._config):
        return obstacle
    if offloads(engine._config.zero_config) and (obstacle := why_not_streamed(engine)):
        return obstacle
    if kind not in RULES:
        package = "torch.optim." if kind.__module__.startswith("torch.") else ""
        return _other_optimizer(package + kind.__name__)
    if is_torchs(optimizer) and (obstacle := _option_obstacle(optimizer.param_groups)):
        return obstacle
    if any(p.requires_grad and p.dtype not in FLOAT_NAMES for p in engine.module.parameters()):
        return "the kernels train only fp32, bf16 and fp16 parameters"
    if wrapper is None:
        return f"{type(engine.optimizer).__name__} has a step of its own"
    if (folding := engine._autoep_folding_spec) is not None and folding.tp_size > 1:
        return "experts are folded over tensor-parallel ranks"
    if obstacle := wrapper.obstacle(engine):
        return obstacle
    if _has_bf16_masters(engine) and copies_lie_apart(engine):
        return "model-parallel ranks share a weight, and random rounding would make them diverge"
    return None


def _config_obstacle(config: Any) -> str | None:
    if stock_step_asked_for():
        return f"{SWITCH} is off"
    if not scope.every_job:
        return "the accelerator is not ds_xpu's"
    zero = config.zero_config
    if offloads(zero) and (obstacle := _offload_obstacle(config)):
        return obstacle
    if config.torch_autocast_enabled and config.torch_autocast_dtype == torch.float16:
        return "torch's GradScaler runs the step under fp16 autocast"
    if not (zero.stage or config.bfloat16_config.enabled or config.float16_config.enabled):
        return "fp32 without ZeRO has no casts or copies to fuse"
    if config.optimizer_legacy_fusion and not zero.stage:
        return "legacy_fusion is on"
    return None


def _offload_obstacle(config: Any) -> str | None:
    zero, bf16 = config.zero_config, config.bfloat16_config
    section = zero.offload_optimizer
    has_narrow_moments = bf16.bf16_optimizer_states or config.optimizer_name == ADAMW_8BIT
    mixes_types = bf16.bf16_master_weights_and_grads and not has_narrow_moments
    obstacles = {
        "it offloads to NVMe": "nvme" in offloads(zero).values(),
        "it offloads only a share of the optimizer": section and section.ratio < 1,
        "ZenFlow, Reflow or SuperOffload has a step of its own": zero.zenflow
        or getattr(zero, "reflow", None)
        or getattr(section, "super_offload", False),
        "it offloads fp16 masters": config.float16_config.fp16_master_weights_and_grads,
        "it offloads bf16 masters without bf16_optimizer_states": mixes_types,
        "it offloads Lion": config.optimizer_name == "lion"
        and "offload_optimizer" in offloads(zero),
    }
    reason = next((reason for reason, holds in obstacles.items() if holds), None)
    return reason or routes.config_obstacle(config, fused=True)


def _option_obstacle(groups: list[dict[str, Any]]) -> str | None:
    option = unserved_option(groups)
    return option and f"the optimizer has {option}=True"


def _other_optimizer(name: str) -> str:
    return f"it fuses the Adam, AdamW and Lion of DeepSpeed, torch and ds_xpu, not {name}"


def _has_bf16_masters(engine: Any) -> bool:
    # Without ZeRO, and in BF16_Optimizer, DeepSpeed ignores the key.
    in_fp32 = engine.zero_optimization_stage() == 1 and engine.get_data_types()[1] == torch.float32
    has_fp32_wrapper = not engine.zero_optimization() or (in_fp32 and not engine.zero_cpu_offload())
    return engine.bf16_master_weights_and_gradients() and not has_fp32_wrapper


def _check_rounding(engine: Any, why_stock: str) -> None:
    """Our own optimizers round stochastically under the stock step too."""
    if isinstance(engine.basic_optimizer, OUR_OPTIMIZERS):
        if copies_lie_apart(engine):
            raise ValueError(
                f"ds_xpu's {type(engine.basic_optimizer).__name__} rounds bf16 masters at random, "
                "so the copies of a weight that model-parallel ranks share would drift apart. "
                f"{NO_BF16_MASTERS}."
            )
    elif stock_step_asked_for():
        tell(f"{ROUNDS_TO_NEAREST}. {NO_BF16_MASTERS}, or unset {SWITCH}.", once=True)
    else:
        raise ValueError(
            f"The fused step cannot serve this job, since {why_stock}, and {ROUNDS_TO_NEAREST}. "
            f"{NO_BF16_MASTERS}."
        )


def _8_bit_obstacle(engine: Any) -> str | None:
    """What AdamW8bit cannot do that the job asks for, and the cure."""
    zero = engine._config.zero_config
    if "offload_optimizer" in offloads(zero) and (reason := why_not_streamed(engine)):
        return f"be offloaded by DeepSpeed's own step, which runs since {reason}. Change that"
    if zero.stage and zero.elastic_checkpoint:
        return "be saved in elastic checkpoints. Remove elastic_checkpoint and use universal ones"
    cause = "since its blocks would round each copy of a shared weight differently"
    if ties_stages(engine):
        return f"train layers that are tied across pipeline stages, {cause}. Untie them"
    flat = zero.stage or (engine.pipeline_parallelism and engine.bfloat16_enabled())
    if flat and is_tensor_parallel(engine):
        return f"serve tensor parallelism on flat partitions, {cause}. Use ZeRO alone"
    return None
