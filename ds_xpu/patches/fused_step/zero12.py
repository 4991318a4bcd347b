"""The fused step of ZeRO-1 and ZeRO-2, whose stock step has no seams to override."""

import math
from typing import Any

from deepspeed import comm as dist
from deepspeed.runtime.utils import all_gather_dp_groups
from deepspeed.runtime.zero.stage_1_and_2 import (
    INITIAL_MICRO_STEP_ID,
    OPTIMIZER_ALLGATHER_TIMER,
    OPTIMIZER_GRADIENTS_TIMER,
    OPTIMIZER_STEP_TIMER,
    OPTIMIZER_TIMERS,
)
from torch import Tensor, bfloat16

from ds_xpu.patches.fused_step.norm import Reading, as_tensor, grad_scale, is_copy, read_gradients
from ds_xpu.patches.fused_step.timers import timed
from ds_xpu.patches.fused_step.update import Shard, update


def step(zero: Any, closure: object = None) -> None:
    zero.micro_step_id = INITIAL_MICRO_STEP_ID
    with timed(zero.timers, OPTIMIZER_GRADIENTS_TIMER):
        norm, zero.overflow = _read(zero)
    if norm == math.inf and (zero.check_grad_overflow or zero.dtype != bfloat16):
        zero.overflow = True
    unscaled_norm = norm / zero.loss_scale
    zero._update_scale(zero.overflow)

    with timed(zero.timers, OPTIMIZER_STEP_TIMER):
        # As in the stock step, a loss scale that has just grown already divides these gradients.
        scale = grad_scale(norm, zero.loss_scale, zero.clip_grad)
        for index in range(len(zero.bit16_groups)):
            if not zero.overflow:
                _update_group(zero, index, scale)
            _release_gradients(zero, index)
    with timed(zero.timers, OPTIMIZER_ALLGATHER_TIMER):
        if not zero.overflow:
            _share_weights(zero)

    if not zero.compute_grad_norm:
        zero._global_grad_norm = None
    else:
        zero._global_grad_norm = math.inf if zero.overflow else as_tensor(unscaled_norm)
    if not zero.overflow:
        zero._lazy_init_hp_params_optimizer_state()
        zero.timers.log(OPTIMIZER_TIMERS)


def own_weights(zero: Any, index: int) -> Tensor:
    """This rank's partition of a group's weights."""
    rank = dist.get_rank(group=zero.real_dp_process_group[index])
    return zero.parallel_partitioned_bit16_groups[index][rank]


def _read(zero: Any) -> Reading:
    if not (zero.compute_grad_norm or zero.check_grad_overflow):
        return Reading(0.0, False)
    counted: list[Tensor] = []
    copies: list[Tensor] = []
    for index, params in enumerate(zero.params_in_partition):
        pieces = zero.averaged_gradients[index]
        grads = (each for each in pieces if each.numel() and not hasattr(each, "_zero_padding"))
        # Any piece beyond the last parameter is padding.
        for param, grad in zip(filter(Tensor.numel, params), grads, strict=False):
            (copies if is_copy(param, zero.model_parallel_rank) else counted).append(grad)

    # Experts' partitions too are spread over the data-parallel group, each on one rank.
    scope = (zero.dp_process_group, zero.model_parallel_group)
    reading = read_gradients({scope: counted}, copies, scope if zero.check_grad_overflow else None)
    return reading if zero.compute_grad_norm else reading._replace(norm=0.0)


def _update_group(zero: Any, index: int, scale: float) -> None:
    groups = zero.optimizer.param_groups
    master = zero.single_partition_of_fp32_groups[index]
    shard = Shard(groups[index], master, zero.averaged_gradients[index], own_weights(zero, index))
    zero.optimizer.param_groups = [groups[index]]  # hooks are shown one group at a time
    try:
        update(zero.optimizer, [shard], scale)
    finally:
        zero.optimizer.param_groups = groups


def _release_gradients(zero: Any, index: int) -> None:
    zero.free_grad_in_param_list(zero.bit16_groups[index])
    zero._release_preflattened_grad_buffers(index)
    zero.averaged_gradients[index] = zero.all_grad_tensors[index] = None


def _share_weights(zero: Any) -> None:
    all_gather_dp_groups(
        zero.bit16_groups_flat,
        zero.parallel_partitioned_bit16_groups,
        zero.real_dp_process_group,
        zero.nccl_start_alignment_factor,
        zero.allgather_bucket_size,
    )
    # A script may have pointed a parameter elsewhere since the last step.
    for index in range(len(zero.bit16_groups)):
        zero._update_model_bit16_weights(index)
