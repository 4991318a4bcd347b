"""What keeps a job from the fused step, and the jobs that no step would train rightly."""

from typing import Any

import torch

from ds_xpu.launch.rank import tell
from ds_xpu.ops.core.checks import FLOAT_NAMES
from ds_xpu.zero import SWITCH, offloads, stock_step_asked_for
from ds_xpu.zero.step.rules import FUSED_NAMES, OUR_OPTIMIZERS, RULES, is_torchs, unserved_option
from ds_xpu.zero.step.shared_weights import copies_lie_apart, is_tensor_parallel, ties_stages

NO_BF16_MASTERS = "Remove bf16_master_weights_and_grads from the config"
ROUNDS_TO_NEAREST = (
    "the stock step rounds bf16 masters to nearest, which drops every update under about 0.3% of "
    "its weight, so the model may hardly learn"
)


def config_obstacle(config: Any) -> str | None:
    """For a DeepSpeedConfig alone."""
    name, params = config.optimizer_name or "the script's optimizer", config.optimizer_params or {}
    if obstacle := _precision_obstacle(config):
        return obstacle
    if name.lower() not in FUSED_NAMES:
        return _other_optimizer(name)
    return _option_obstacle([params]) if params.get("torch_adam") else None


def engine_obstacle(engine: Any, wrapper: Any) -> str | None:
    optimizer, kind = engine.basic_optimizer, type(engine.basic_optimizer)
    if obstacle := _precision_obstacle(engine._config):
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
    if has_bf16_masters(engine) and copies_lie_apart(engine):
        return "model-parallel ranks share a weight, and random rounding would make them diverge"
    return None


def _precision_obstacle(config: Any) -> str | None:
    zero = config.zero_config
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


def has_bf16_masters(engine: Any) -> bool:
    # Without ZeRO, and in BF16_Optimizer, DeepSpeed ignores the key.
    in_fp32 = engine.zero_optimization_stage() == 1 and engine.get_data_types()[1] == torch.float32
    has_fp32_wrapper = not engine.zero_optimization() or (in_fp32 and not engine.zero_cpu_offload())
    return engine.bf16_master_weights_and_gradients() and not has_fp32_wrapper


def check_rounding(engine: Any, why_stock: str) -> None:
    """Refuses bf16 masters under the stock step, unless the optimizer rounds stochastically."""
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


def check_8_bits(engine: Any, why_stock_offload: str | None) -> None:
    if obstacle := _8_bit_obstacle(engine, why_stock_offload):
        raise ValueError(f'AdamW8bit cannot {obstacle}, or use "type": "AdamW".')


def _8_bit_obstacle(engine: Any, reason: str | None) -> str | None:
    """What AdamW8bit cannot do that the job asks for, and the cure."""
    zero = engine._config.zero_config
    if "offload_optimizer" in offloads(zero) and reason:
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
