"""Whether our own collectives serve a job, or DeepSpeed's. Every rank must answer alike."""

from typing import Any

import torch
from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator

from ds_xpu.launch import known_values
from ds_xpu.launch.rank import tell
from ds_xpu.zero import SWITCH, offloads, scope, stock_step_asked_for
from ds_xpu.zero.wire.checks import check_known_values


def config_obstacle(config: Any, fused: bool, nodes: int = 1) -> str | None:
    """For a DeepSpeedConfig at ZeRO-1 to ZeRO-3. The planner asks this too."""
    zero = config.zero_config
    is_3 = zero.stage == 3
    obstacles = {
        f"{SWITCH} is off": stock_step_asked_for(),
        "the accelerator is not ds_xpu's": not scope.every_job,
        # At ZeRO-3 any optimizer finds its gradients where it expects them, but Muon.
        "the optimizer's step is not fused": not fused
        and (not is_3 or offloads(zero) or config.optimizer_name == "muon"),
        "elastic_checkpoint is on": not is_3 and zero.elastic_checkpoint,
        "reduce_scatter is off": not zero.reduce_scatter,
        "gradients are scaled before they are summed": config.prescale_gradients
        or config.gradient_predivide_factor != 1,
        "torch_autocast gives parameters types of their own": config.torch_autocast_enabled,
        "zero_hpz_partition_size is set": is_3 and zero.zero_hpz_partition_size > 1,
        "frozen weights are quantized": is_3 and zero.zero_quantized_nontrainable_weights,
        "ZeRO++ sends less between nodes": is_3 and nodes > 1 and _is_quantized(zero),
        "the hybrid engine gathers weights itself": is_3 and config.hybrid_engine.enabled,
    }
    return next((reason for reason, holds in obstacles.items() if holds), None)


def obstacle(engine: Any, fused: bool) -> str | None:
    nodes = dist.get_world_size() // max(get_accelerator().device_count(), 1)
    return config_obstacle(engine._config, fused, nodes) or _engine_obstacle(engine)


def ours_serve(engine: Any, fused: bool) -> bool:
    """For a job with one of the wrappers of ZeRO-1 to ZeRO-3."""
    reason = obstacle(engine, fused)
    if reason and engine.seq_dp_world_size > 1 and not stock_step_asked_for():
        tell(f"DeepSpeed's own collectives are in use, not ds_xpu's, since {reason}.")
    return reason is None


def _engine_obstacle(engine: Any) -> str | None:
    if engine.has_moe_layers:
        return "the model has DeepSpeed's experts"
    if engine.pipeline_parallelism:
        return "the model is a pipeline"
    if engine.mpu is not None or engine.seq_dp_world_size != dist.get_world_size():
        return "the job has tensor or sequence parallelism"
    if not getattr(engine, "gradient_average", True):
        return "gradients are not averaged"
    return None


def check_collectives(engine: Any) -> None:
    """Each kind that the job may use, in each type."""
    stage, zero = engine.zero_optimization_stage(), engine._config.zero_config
    dtypes = dict.fromkeys(
        [torch.float32, engine.get_data_types()[0], engine.communication_data_type]
    )
    group = engine.seq_data_parallel_group
    check_known_values(group, dtypes, known_values.KINDS if stage else known_values.KINDS[:1])
    if stage and zero.zero_quantized_gradients:
        check_known_values(group, [torch.int32], [known_values.ALL_TO_ALL])
    if stage:
        check_known_values(group, [torch.int32], ["all-gather"])


def _is_quantized(zero: Any) -> bool:
    return zero.zero_quantized_gradients or zero.zero_quantized_weights
