"""The wrapper for ZeRO-1 and ZeRO-2 with DeepSpeed's own buckets and collectives."""

from collections.abc import Container
from functools import partial
from itertools import chain
from typing import Any

import torch
from deepspeed.runtime.utils import all_gather_dp_groups
from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum
from torch import Tensor

from ds_xpu.ops.optimizers.square_sums import square_sums
from ds_xpu.zero import stock_step_asked_for
from ds_xpu.zero.reduction.strategies import OneRank
from ds_xpu.zero.route import Route
from ds_xpu.zero.step.norm import (
    GradientNorm,
    is_copy,
    read_gradients,
    sums_to_norms,
)
from ds_xpu.zero.step.update import Shard, update
from ds_xpu.zero.wire.agreement import OTHER_PATHS, Checksum
from ds_xpu.zero.wrappers.stage12 import Stage12

_MOVED_APART = (OffloadStateTypeEnum.hp_params, OffloadStateTypeEnum.lp_params)


class Stage12Bucketed(Stage12):
    def __init__(self, engine: Any, route: Route, *args: Any, **kwargs: Any) -> None:
        self._shared_masters: list[int] = []  # the groups whose bf16 master is the weight itself
        self._reads_norm_in_place = not stock_step_asked_for()
        self._reduced = Checksum()
        super().__init__(engine, route, *args, **kwargs)
        self.reduction = route.reduction(self)
        self._share_masters()
        self._added: set[int] = set()  # the parameters that this backward pass has handed over
        for param in chain(*self.bit16_groups) if self.partition_gradients else ():
            hook = partial(self._before_gradient, self.get_param_id(param))
            self._grad_acc_hooks.append(param.register_hook(hook))

    # The backward pass. Under reentrant checkpoints, a module that is used twice has two gradients.

    def _before_gradient(self, key: int, _grad: Tensor) -> None:
        """DeepSpeed reduces a parameter once in a pass, so a repeat begins another pass for it."""
        if key in self._added and not isinstance(self.reduction, OneRank):
            is_boundary = self.is_gradient_accumulation_boundary()
            self.set_gradient_accumulation_boundary(False)
            self.independent_gradient_partition_epilogue()
            self.set_gradient_accumulation_boundary(is_boundary)

    def reduce_independent_p_g_buckets_and_remove_grads(self, param: Tensor, i: int) -> None:
        is_nested = torch._C._current_graph_task_id() not in (self._backward_task, -1)
        if is_nested and not self.partition_gradients:
            return  # ZeRO-1 holds whole gradients anyway, so `reduce_gradients` can take it
        if self.get_gradient_for_reduction(param) is not None:
            self._reduced.add(self.get_param_id(param))
            self._added.add(self.get_param_id(param))
        self.reduction.add(param, i)

    def copy_grads_in_partition(self, param: Tensor, group_idx: int | None = None) -> None:
        self.reduction.keep(param, group_idx)

    def get_all_grad_tensors(self, tensor_list: list[Tensor], dtype: Any) -> list[Tensor]:
        return self.reduction.collect(tensor_list, dtype)

    def independent_gradient_partition_epilogue(self) -> None:
        self.reduction.finish()
        self._added.clear()

    def reduce_gradients(self, pipeline_parallel: bool = False) -> None:
        """ZeRO-1's `overlap_comm` would skip what only the earlier micro batches used."""
        if self.overlap_comm:
            waiting = {key for bucket in self.ipg_buckets.values() for *_, key in bucket.params}
            for index, params in enumerate(self.bit16_groups):
                for param in params:
                    key = self.get_param_id(param)
                    if key not in waiting and not self.params_already_reduced[key]:
                        self.process_gradients(param, index)
        super().reduce_gradients(pipeline_parallel)

    def discard_gradients(self) -> None:
        super().discard_gradients()
        self._reduced = Checksum()
        self._added.clear()
        for bucket in self.ipg_buckets.values():
            bucket.clear()
        self.extra_large_param_to_reduce.clear()
        self.previous_reduced_grads.clear()
        self.params_already_reduced[:] = [False] * len(self.params_already_reduced)
        if self.cpu_offload:
            self.reset_cpu_buffers()
            self._offload_accumulated_param_ids.clear()
            self._offload_partition_only_param_ids.clear()
            self._offload_unpublished_param_ids.clear()

    # The step.

    def check_ranks(self) -> None:
        self._reduced.check(self.dp_process_group, self.readback, OTHER_PATHS)

    def _read_gradients(self) -> GradientNorm:
        if not (self.compute_grad_norm or self.check_grad_overflow):
            self.readback.read()
            return GradientNorm(0.0, False)
        counted: list[Tensor] = []
        copies: list[Tensor] = []
        for index, params in enumerate(self.params_in_partition):
            pieces = self.averaged_gradients[index]
            grads = (each for each in pieces if each.numel() and not hasattr(each, "_zero_padding"))
            # Any piece beyond the last parameter is padding.
            for param, grad in zip(filter(Tensor.numel, params), grads, strict=False):
                (copies if is_copy(param, self.model_parallel_rank) else counted).append(grad)

        # Experts' partitions too are spread over the data-parallel group, each on one rank.
        scope = (self.dp_process_group, self.model_parallel_group)
        found = read_gradients(
            self.readback, {scope: counted}, copies, scope if self.check_grad_overflow else None
        )
        return found if self.compute_grad_norm else found._replace(norm=0.0)

    def _update(self, index: int, scale: float) -> None:
        master, grads = self.single_partition_of_fp32_groups[index], self.averaged_gradients[index]
        shard = Shard(self.optimizer.param_groups[0], master, grads, self._own_weights(index))
        update(self.optimizer, [shard], scale)

    def _share_weights(self) -> None:
        all_gather_dp_groups(
            self.bit16_groups_flat,
            self.parallel_partitioned_bit16_groups,
            self.real_dp_process_group,
            self.nccl_start_alignment_factor,
            self.allgather_bucket_size,
        )

    # The norm under offload, which DeepSpeed takes from an fp64 copy of each gradient.

    def set_norm_for_param_grad_in_gpu(self, param: Tensor) -> None:
        if not self._reads_norm_in_place:
            return super().set_norm_for_param_grad_in_gpu(param)
        key = self.get_param_id(param)
        _, start, _, count = self.grad_position[key]
        grad = self.get_param_gradient_attribute(param)
        grad = param.grad if grad is None else grad
        assert grad is not None
        owned = grad.view(-1)[start : start + count]
        self.norm_for_param_grads[key] = square_sums([owned], owned.device)

    def complete_grad_norm_calculation_for_cpu_offload(self, params: list[Tensor]) -> Tensor:
        sums_to_norms(self.norm_for_param_grads)
        return super().complete_grad_norm_calculation_for_cpu_offload(params)

    # bf16 masters that are the weights themselves, as ZeRO-3 has them.

    def _share_masters(self) -> None:
        for index, master in enumerate(self.single_partition_of_fp32_groups):
            if self.fused and master.dtype == self._own_weights(index).dtype == torch.bfloat16:
                master.data = self._own_weights(index)
                self._shared_masters.append(index)
        if self._shared_masters:
            self._link_all_hp_params()
            self._relink_hp_params_optimizer_state()

    def _get_groups_without_padding(self, groups_with_padding: list[Tensor]) -> list[Tensor]:
        masters = super()._get_groups_without_padding(groups_with_padding)
        if not self._shared_masters:
            return masters
        # torch saves all the storage behind a view, which here is every rank's partition.
        return [master.detach().to("cpu", copy=True) for master in masters]

    def offload_states(
        self, include: Container[Any] | None = None, *args: Any, **kwargs: Any
    ) -> None:
        # DeepSpeed moves masters and weights separately, and a view would hold on to memory.
        if include is None or any(kind in include for kind in _MOVED_APART):
            while self._shared_masters:
                master = self.single_partition_of_fp32_groups[self._shared_masters.pop()]
                master.data = master.data.clone()
        super().offload_states(include, *args, **kwargs)

    def reload_states(self, *args: Any, **kwargs: Any) -> None:
        super().reload_states(*args, **kwargs)
        if not self._shared_masters:
            self._share_masters()
