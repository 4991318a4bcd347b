"""The whole choice of whose code serves a job: its step, its collectives and its offload.

Construction, the log and the planner all read one `Route`.
"""

from dataclasses import dataclass
from typing import Any

import torch
from deepspeed import comm as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.config import DtypeEnum

from ds_xpu.zero import ADAMW_8BIT, SWITCH, offloads, offloads_to, scope, stock_step_asked_for
from ds_xpu.zero.reduction.strategies import OneRank, Reduction, SummedInPlace
from ds_xpu.zero.section import encodes_frozen
from ds_xpu.zero.step.choice import config_obstacle, engine_obstacle

# Above this, the host's time for our buckets at ZeRO-1 and 2 nears twice DeepSpeed's. Each rank
# adds a bucket, and a row to every bucket. `benchmarks/many_ranks.py` measures it.
MOST_RANKS_SCATTERED = 32


@dataclass(frozen=True)
class Route:
    why_stock_step: str | None  # None for the fused step
    why_stock_collectives: str | None  # None where ours serve, or there is nothing to send
    has_our_collectives: bool
    has_our_offload: bool
    reduction: type[Reduction]  # at ZeRO-1 and 2 with DeepSpeed's collectives

    @property
    def is_fused(self) -> bool:
        return self.why_stock_step is None


def route_of(config: Any, ranks: int) -> Route:
    """For a DeepSpeedConfig alone, whose script gives no optimizer and no model parallelism."""
    return _route(config, ranks, config_obstacle(config), None)


def route_of_engine(engine: Any, wrapper: Any) -> Route:
    """`wrapper` is our class for the one that the engine chose, or None if there is none."""
    step = engine_obstacle(engine, wrapper)
    return _route(engine._config, engine.seq_dp_world_size, step, _parallelism(engine))


def why_stock_offload(engine: Any) -> str | None:
    """Before the engine has made its optimizer, which is taken to be one that is fused."""
    route = _route(engine._config, engine.seq_dp_world_size, None, _parallelism(engine))
    return route.why_stock_step


def weights_dtype(config: Any) -> torch.dtype:
    if config.float16_config.enabled:
        return torch.float16
    return torch.bfloat16 if config.bfloat16_config.enabled else torch.float32


def _route(config: Any, ranks: int, step: str | None, parallelism: str | None) -> Route:
    zero, is_offloaded = config.zero_config, bool(offloads(config.zero_config))
    collectives = _switch() or _collectives_obstacle(config, ranks) or parallelism
    # Our offload is built on our collectives and our step, so a job has all three or none.
    step = _switch() or (is_offloaded and (_offload_obstacle(config) or collectives)) or step
    # At ZeRO-3 any optimizer finds its gradients where it expects them, but Muon.
    if step and (zero.stage < 3 or is_offloaded or config.optimizer_name == "muon"):
        collectives = _switch() or "the optimizer's step is not fused"

    dtype = weights_dtype(config)
    sums = DtypeEnum(config.grad_accum_dtype).value if config.grad_accum_dtype else dtype
    # bf16 with fp32 sums at ZeRO-1 has a wrapper of its own, and one rank has nothing to scatter.
    has_whole_sums = zero.stage == 1 and (dtype, sums) == (torch.bfloat16, torch.float32)
    is_wanted = zero.stage == 3 or is_offloaded or (zero.stage and ranks > 1 and not has_whole_sums)
    is_ours = bool(is_wanted) and not collectives
    reduction = Reduction if step or sums != dtype else _fused_reduction(config, ranks)
    why = collectives if is_wanted else None
    return Route(step or None, why, is_ours, is_ours and is_offloaded, reduction)


def _first(obstacles: dict[str, Any]) -> str | None:
    return next((reason for reason, holds in obstacles.items() if holds), None)


def _switch() -> str | None:
    is_off, is_foreign = stock_step_asked_for(), not scope.every_job
    return _first({f"{SWITCH} is off": is_off, "the accelerator is not ds_xpu's": is_foreign})


def _collectives_obstacle(config: Any, ranks: int) -> str | None:
    zero, is_3 = config.zero_config, config.zero_config.stage == 3
    is_compressed = zero.zero_quantized_gradients or zero.zero_quantized_weights
    is_scaled = config.prescale_gradients or config.gradient_predivide_factor != 1
    # DeepSpeed's own offload and compression would not serve these jobs as ours do.
    is_plain_12 = not (is_3 or is_compressed or offloads(zero))
    return _first(
        {
            "reduce_scatter is off": not zero.reduce_scatter,
            "elastic_checkpoint is on": not is_3 and zero.elastic_checkpoint,
            "gradients are scaled before they are summed": is_scaled,
            "torch_autocast gives parameters types of their own": config.torch_autocast_enabled,
            "zero_hpz_partition_size is set": is_3 and zero.zero_hpz_partition_size > 1,
            "frozen weights are quantized, beside NVMe": encodes_frozen(config)
            and offloads_to(zero.offload_param) == "nvme",
            "weights are fetched by all-reduce": is_3 and zero.use_all_reduce_for_fetch_params,
            "the hybrid engine gathers weights itself": is_3 and config.hybrid_engine.enabled,
            f"ours cost the host more time above {MOST_RANKS_SCATTERED} ranks": is_plain_12
            and ranks > MOST_RANKS_SCATTERED,
        }
    )


def _parallelism(engine: Any) -> str | None:
    zero, everyone = engine._config.zero_config, dist.get_world_size()
    is_compressed = zero.stage == 3 and (
        zero.zero_quantized_gradients or zero.zero_quantized_weights
    )
    nodes = everyone // max(get_accelerator().device_count(), 1)
    is_split = engine.mpu is not None or engine.seq_dp_world_size != everyone
    return _first(
        {
            "ZeRO++ sends less between nodes": is_compressed and nodes > 1,
            "the model has DeepSpeed's experts": engine.has_moe_layers,
            "the model is a pipeline": engine.pipeline_parallelism,
            "the job has tensor or sequence parallelism": is_split,
            "gradients are not averaged": not engine.gradient_average,
        }
    )


def _offload_obstacle(config: Any) -> str | None:
    zero, bf16 = config.zero_config, config.bfloat16_config
    section = zero.offload_optimizer
    has_narrow_moments = bf16.bf16_optimizer_states or config.optimizer_name == ADAMW_8BIT
    mixes_types = bf16.bf16_master_weights_and_grads and not has_narrow_moments
    has_own_step = zero.zenflow or getattr(zero, "reflow", None)
    return _first(
        {
            "it offloads to NVMe": "nvme" in offloads(zero).values(),
            "it offloads only a share of the optimizer": section and section.ratio < 1,
            "ZenFlow, Reflow or SuperOffload has a step of its own": has_own_step
            or getattr(section, "super_offload", False),
            "it offloads fp16 masters": config.float16_config.fp16_master_weights_and_grads,
            "it offloads bf16 masters without bf16_optimizer_states": mixes_types,
            "it offloads Lion": config.optimizer_name == "lion"
            and "offload_optimizer" in offloads(zero),
        }
    )


def _fused_reduction(config: Any, ranks: int) -> type[Reduction]:
    is_lossless = config.communication_data_type in (None, weights_dtype(config), torch.float32)
    is_alone = ranks == 1 and is_lossless and not config.torch_autocast_enabled
    return OneRank if is_alone else SummedInPlace
