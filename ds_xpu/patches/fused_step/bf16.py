"""The fused step of BF16_Optimizer: bf16 pipelines, and ZeRO-1 with fp32 accumulation."""

import math
from typing import Any

import torch
from deepspeed import comm as dist
from deepspeed.runtime.utils import all_gather_dp_groups

from ds_xpu.patches.fused_step.norm import as_tensor, grad_scale
from ds_xpu.patches.fused_step.replicated import read_replicated
from ds_xpu.patches.fused_step.update import Shard, update


@torch.no_grad()  # the flat weights require gradients, and gloo gathers into views of them
def step(wrapper: Any, closure: object = None) -> None:
    if closure is not None:
        raise NotImplementedError("BF16_Optimizer takes no closure.")
    norm = read_replicated(wrapper, wrapper.bf16_groups, wrapper.fp32_groups_gradients).norm
    wrapper.overflow = norm == math.inf
    if wrapper.overflow:
        wrapper._global_grad_norm = norm
        wrapper.clear_lp_grads()
    else:
        _update(wrapper, grad_scale(norm, 1.0, wrapper.clip_grad))
        wrapper._global_grad_norm = norm if wrapper.has_moe_layers else as_tensor(norm)
    wrapper.clear_hp_grads()


def _update(wrapper: Any, scale: float) -> None:
    shards = [
        Shard(
            group,
            wrapper.fp32_groups_flat_partition[index],
            [wrapper.fp32_groups_gradient_flat_partition[index]],
            wrapper.bf16_partitioned_groups[index][dist.get_rank(group=ranks)],
        )
        for index, (group, ranks) in enumerate(
            zip(wrapper.optimizer.param_groups, wrapper.real_dp_process_group, strict=True)
        )
    ]
    update(wrapper.optimizer, shards, scale)
    wrapper._lazy_init_hp_params_optimizer_state()
    all_gather_dp_groups(
        wrapper.bf16_groups_flat,
        wrapper.bf16_partitioned_groups,
        wrapper.real_dp_process_group,
        wrapper.nccl_start_alignment_factor,
        wrapper.allgather_bucket_size,
    )
