"""The wrapper for ZeRO-1 and ZeRO-2."""

import math
from collections.abc import Container, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from deepspeed import comm as dist
from deepspeed.runtime.utils import all_gather_dp_groups
from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum
from deepspeed.runtime.zero.stage_1_and_2 import (
    INITIAL_MICRO_STEP_ID,
    OPTIMIZER_ALLGATHER_TIMER,
    OPTIMIZER_GRADIENTS_TIMER,
    OPTIMIZER_STEP_TIMER,
    OPTIMIZER_TIMERS,
)
from torch import Tensor

from ds_xpu.ops.optimizers.square_sums import square_sums
from ds_xpu.zero import accessors, stock_step_asked_for, upstream
from ds_xpu.zero.agreement import OTHER_PATHS, Trail
from ds_xpu.zero.edits import adopt, return_moved
from ds_xpu.zero.reduction.saved_state import INTERLEAVED, in_stock_order
from ds_xpu.zero.reduction.strategies import OneRank, reduction_for
from ds_xpu.zero.step.norm import (
    GradientNorm,
    as_tensor,
    grad_scale,
    is_copy,
    read_gradients,
    sums_to_norms,
)
from ds_xpu.zero.step.update import Shard, update
from ds_xpu.zero.wire.wire import Wire
from ds_xpu.zero.wrapper import Wrapper, timed

_MOVED_APART = (OffloadStateTypeEnum.hp_params, OffloadStateTypeEnum.lp_params)


class Stage12(Wrapper, upstream.StockStage12):
    def __init__(self, engine: Any, fused: bool, *args: Any, **kwargs: Any) -> None:
        self._shared_masters: list[int] = []  # the groups whose bf16 master is the weight itself
        self._reads_norm_in_place = not stock_step_asked_for()
        self._reduced = Trail()
        super().__init__(engine, fused, *args, **kwargs)
        self.reduction = reduction_for(engine, fused)(self)
        self._share_masters()
        self._added: set[int] = set()  # the parameters that this backward pass has handed over
        self._watch_for_repeats()

    # The backward pass. Under reentrant checkpoints, a module that is used twice has two gradients.

    def _watch_for_repeats(self) -> None:
        for param in chain(*self.bit16_groups) if self.partition_gradients else ():
            hook = partial(self._before_gradient, self.get_param_id(param))
            self._grad_acc_hooks.append(param.register_hook(hook))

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
        self._reduced = Trail()
        self._added.clear()
        for bucket in self.ipg_buckets.values():
            bucket.clear()
        self.extra_large_param_to_reduce.clear()
        self.previous_reduced_grads.clear()
        self.params_already_reduced[:] = [False] * len(self.params_already_reduced)
        self._release_ipg_buffers()
        self.micro_step_id = INITIAL_MICRO_STEP_ID
        for index in range(len(self.bit16_groups)):
            self._release_gradients(index)
        if self.cpu_offload:
            self.reset_cpu_buffers()
            self._offload_accumulated_param_ids.clear()
            self._offload_partition_only_param_ids.clear()
            self._offload_unpublished_param_ids.clear()

    # The step.

    def check_ranks(self) -> None:
        self._reduced.check(self.dp_process_group, self.readings, OTHER_PATHS)

    def fused_step(self) -> None:
        self.micro_step_id = INITIAL_MICRO_STEP_ID
        with timed(self.timers, OPTIMIZER_GRADIENTS_TIMER):
            norm, self.overflow = self._read_gradients()
        if norm == math.inf and (self.check_grad_overflow or self.dtype != torch.bfloat16):
            self.overflow = True
        unscaled_norm = norm / self.loss_scale
        self._update_scale(self.overflow)

        with timed(self.timers, OPTIMIZER_STEP_TIMER):
            if not self.overflow:
                self._update_groups(grad_scale(norm, self.loss_scale, self.clip_grad))
            for index in range(len(self.bit16_groups)):
                self._release_gradients(index)
        with timed(self.timers, OPTIMIZER_ALLGATHER_TIMER):
            if not self.overflow:
                self._share_weights()

        if not self.compute_grad_norm:
            self._global_grad_norm = None
        else:
            self._global_grad_norm = math.inf if self.overflow else as_tensor(unscaled_norm)
        if not self.overflow:
            self._lazy_init_hp_params_optimizer_state()
            self.timers.log(OPTIMIZER_TIMERS)

    def _own_weights(self, index: int) -> Tensor:
        """This rank's partition of a group's weights."""
        rank = dist.get_rank(group=self.real_dp_process_group[index])
        return self.parallel_partitioned_bit16_groups[index][rank]

    def _read_gradients(self) -> GradientNorm:
        if not (self.compute_grad_norm or self.check_grad_overflow):
            self.readings.read()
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
            self.readings, {scope: counted}, copies, scope if self.check_grad_overflow else None
        )
        return found if self.compute_grad_norm else found._replace(norm=0.0)

    def _update_groups(self, scale: float) -> None:
        groups = self.optimizer.param_groups
        try:
            for index, group in enumerate(groups):
                self.optimizer.param_groups = [group]  # hooks are shown one group at a time
                self._update(index, scale)
        finally:
            self.optimizer.param_groups = groups

    def _update(self, index: int, scale: float) -> None:
        master, grads = self.single_partition_of_fp32_groups[index], self.averaged_gradients[index]
        shard = Shard(self.optimizer.param_groups[0], master, grads, self._own_weights(index))
        update(self.optimizer, [shard], scale)

    def _release_gradients(self, index: int) -> None:
        self.free_grad_in_param_list(self.bit16_groups[index])
        self._release_preflattened_grad_buffers(index)
        self.averaged_gradients[index] = self.all_grad_tensors[index] = None

    def _share_weights(self) -> None:
        all_gather_dp_groups(
            self.bit16_groups_flat,
            self.parallel_partitioned_bit16_groups,
            self.real_dp_process_group,
            self.nccl_start_alignment_factor,
            self.allgather_bucket_size,
        )

    # Weights that the script sets.

    def watched_weights(self) -> tuple[Iterable[Tensor], Sequence[Tensor]]:
        if OffloadStateTypeEnum.lp_params in self.offloaded_states:
            return (), ()
        return chain(*self.bit16_groups), [weight for _, weight in self._masters_and_weights()]

    def adopt_edits(self) -> None:
        if OffloadStateTypeEnum.lp_params in self.offloaded_states:
            return
        for index, flat in enumerate(self.bit16_groups_flat):
            params = self.round_robin_bit16_groups[index]
            return_moved(params, self.round_robin_bit16_offsets[index], flat)
        self._adopt(self._masters_and_weights())

    def _adopt(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        for master, weight in pairs:
            adopt(master, weight)

    def _masters_and_weights(self) -> list[tuple[Tensor, Tensor]]:
        return [(master, self._own_weights(index)) for index, master in enumerate(self.masters)]

    @property
    def masters(self) -> list[Tensor]:
        return self.single_partition_of_fp32_groups

    def show_masters(self) -> None:
        self.update_lp_params()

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

    # bf16 masters that are the weights themselves, as ZeRO-3 has them, and 8-bit moments.

    def _share_masters(self) -> None:
        for index, master in enumerate(self.single_partition_of_fp32_groups):
            if self.fused and master.dtype == self._own_weights(index).dtype == torch.bfloat16:
                master.data = self._own_weights(index)
                self._shared_masters.append(index)
        if self._shared_masters:
            self._link_all_hp_params()
            self._relink_hp_params_optimizer_state()

    def _link_all_hp_params(self) -> None:
        super()._link_all_hp_params()
        accessors.install(self, self.bit16_groups)

    def _get_groups_without_padding(self, groups_with_padding: list[Tensor]) -> list[Tensor]:
        masters = super()._get_groups_without_padding(groups_with_padding)
        if not self._shared_masters:
            return masters
        # torch saves all the storage behind a view, which here is every rank's partition.
        return [master.detach().to("cpu", copy=True) for master in masters]

    def load_state_dict(self, state_dict_list: Any, *args: Any, **kwargs: Any) -> None:
        if any(each and INTERLEAVED in each for each in state_dict_list or ()):
            state_dict_list = in_stock_order(state_dict_list, Wire(self.engine, overlaps=False))
        super().load_state_dict(state_dict_list, *args, **kwargs)
        if self.has_8_bit_moments:  # which drops DeepSpeed's views of the loaded values
            self._relink_hp_params_optimizer_state()

    def offload_states(
        self, include: Container[Any] | None = None, *args: Any, **kwargs: Any
    ) -> None:
        # DeepSpeed moves masters and weights separately, and a view would hold on to memory.
        if include is None or any(kind in include for kind in _MOVED_APART):
            while self._shared_masters:
                master = self.single_partition_of_fp32_groups[self._shared_masters.pop()]
                master.data = master.data.clone()
        super().offload_states(include, *args, **kwargs)
        self.edits.forget()

    def reload_states(self, *args: Any, **kwargs: Any) -> None:
        super().reload_states(*args, **kwargs)
        if not self._shared_masters:
            self._share_masters()
