"""The wrapper for bf16 pipelines, and for ZeRO-1 with fp32 accumulation."""

import math
from typing import Any

import torch
from deepspeed import comm as dist
from deepspeed.runtime.utils import all_gather_dp_groups

from ds_xpu.zero import upstream
from ds_xpu.zero.eight_bit.fragments import show_values
from ds_xpu.zero.step.norm import as_tensor, grad_scale
from ds_xpu.zero.step.replicated import read_replicated
from ds_xpu.zero.step.update import Shard, update
from ds_xpu.zero.wrapper import Wrapper


class Bf16(Wrapper, upstream.StockBf16):
    _global_grad_norm: Any

    @torch.no_grad()  # the flat weights require gradients, and gloo gathers into views of them
    def fused_step(self) -> None:
        grads = self.fp32_groups_gradients
        norm = read_replicated(self.engine, self.optimizer, self.bf16_groups, grads).norm
        self.overflow = norm == math.inf
        if self.overflow:
            self._global_grad_norm = norm
            self.clear_lp_grads()
        else:
            self._update(grad_scale(norm, 1.0, self.clip_grad))
            self._global_grad_norm = norm if self.has_moe_layers else as_tensor(norm)
        self.clear_hp_grads()

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super().load_state_dict(*args, **kwargs)
        if self.has_8_bit_moments:  # which drops DeepSpeed's views of the loaded values
            self._relink_hp_params_optimizer_state()

    def _link_all_hp_params(self) -> None:
        super()._link_all_hp_params()
        if self.has_8_bit_moments:
            show_values(self.optimizer, self.bf16_groups, self.fp32_groups_flat_partition)

    def _update(self, scale: float) -> None:
        shards = [
            Shard(
                group,
                self.fp32_groups_flat_partition[index],
                [self.fp32_groups_gradient_flat_partition[index]],
                self.bf16_partitioned_groups[index][dist.get_rank(group=ranks)],
            )
            for index, (group, ranks) in enumerate(
                zip(self.optimizer.param_groups, self.real_dp_process_group, strict=True)
            )
        ]
        update(self.optimizer, shards, scale)
        self._lazy_init_hp_params_optimizer_state()
        all_gather_dp_groups(
            self.bf16_groups_flat,
            self.bf16_partitioned_groups,
            self.real_dp_process_group,
            self.nccl_start_alignment_factor,
            self.allgather_bucket_size,
        )
