"""The wrapper for bf16 pipelines, and for ZeRO-1 with fp32 accumulation."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from typing import Any

import torch
from deepspeed import comm as dist
from deepspeed.runtime.utils import all_gather_dp_groups
from torch import Tensor

from ds_xpu.zero import upstream
from ds_xpu.zero.changes import accessors
from ds_xpu.zero.changes.edits import adopt, return_moved
from ds_xpu.zero.step.norm import as_tensor, grad_scale, say_skipped
from ds_xpu.zero.step.replicated import read_replicated
from ds_xpu.zero.step.update import Shard, update
from ds_xpu.zero.wrappers.wrapper import Wrapper


class Bf16(Wrapper, upstream.StockBf16):
    _global_grad_norm: Any

    def step(self, closure: Any = None) -> None:
        super().step(closure)
        if self.overflow:
            say_skipped()

    @torch.no_grad()  # the flat weights require gradients, and gloo gathers into views of them
    def fused_step(self) -> None:
        grads = self.fp32_groups_gradients
        norm = read_replicated(self, self.bf16_groups, grads).norm
        self.overflow = norm == math.inf
        if self.overflow:
            self._global_grad_norm = norm
            self.clear_lp_grads()
        else:
            self._update(grad_scale(norm, 1.0, self.clip_grad))
            self._global_grad_norm = norm if self.has_moe_layers else as_tensor(norm)
        self.clear_hp_grads()

    def watched_weights(self) -> tuple[Iterable[Tensor], Sequence[Tensor]]:
        return chain(*self.bf16_groups), list(map(self._own_weights, range(len(self.masters))))

    def adopt_edits(self) -> None:
        for index, params in enumerate(self.bf16_groups):
            starts = accumulate(map(Tensor.numel, params), initial=0)
            return_moved(params, starts, self.bf16_groups_flat[index])
            adopt(self.fp32_groups_flat_partition[index], self._own_weights(index))

    def show_masters(self) -> None:
        self.update_lp_params()

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super().load_state_dict(*args, **kwargs)
        if self.has_8_bit_moments:  # which drops DeepSpeed's views of the loaded values
            self._relink_hp_params_optimizer_state()

    def _link_all_hp_params(self) -> None:
        super()._link_all_hp_params()
        accessors.install(self, self.bf16_groups)

    @property
    def masters(self) -> list[Tensor]:
        return self.fp32_groups_flat_partition

    def _own_weights(self, index: int) -> Tensor:
        rank = dist.get_rank(group=self.real_dp_process_group[index])
        return self.bf16_partitioned_groups[index][rank]

    def _update(self, scale: float) -> None:
        shards = [
            Shard(
                group,
                self.fp32_groups_flat_partition[index],
                [self.fp32_groups_gradient_flat_partition[index]],
                self._own_weights(index),
            )
            for index, group in enumerate(self.optimizer.param_groups)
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
