"""What the wrappers for ZeRO-1 and ZeRO-2 share. Each subclass has its own way to reduce."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import torch
from deepspeed import comm as dist
from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum
from deepspeed.runtime.zero.stage_1_and_2 import (
    INITIAL_MICRO_STEP_ID,
    OPTIMIZER_ALLGATHER_TIMER,
    OPTIMIZER_GRADIENTS_TIMER,
    OPTIMIZER_STEP_TIMER,
    OPTIMIZER_TIMERS,
)
from torch import Tensor

from ds_xpu.zero import upstream
from ds_xpu.zero.changes import accessors
from ds_xpu.zero.changes.edits import adopt, return_moved
from ds_xpu.zero.reduction.saved_state import INTERLEAVED, in_stock_order
from ds_xpu.zero.step.norm import (
    GradientNorm,
    as_tensor,
    grad_scale,
)
from ds_xpu.zero.wire.wire import Wire
from ds_xpu.zero.wrappers.wrapper import Wrapper, timed


class Stage12(Wrapper, upstream.StockStage12):
    def discard_gradients(self) -> None:
        super().discard_gradients()
        self._release_ipg_buffers()
        self.micro_step_id = INITIAL_MICRO_STEP_ID
        for index in range(len(self.bit16_groups)):
            self._release_gradients(index)

    # The step.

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
        raise NotImplementedError

    def _update(self, index: int, scale: float) -> None:
        raise NotImplementedError

    def _share_weights(self) -> None:
        raise NotImplementedError

    def _update_groups(self, scale: float) -> None:
        groups = self.optimizer.param_groups
        try:
            for index, group in enumerate(groups):
                self.optimizer.param_groups = [group]  # hooks are shown one group at a time
                self._update(index, scale)
        finally:
            self.optimizer.param_groups = groups

    def _release_gradients(self, index: int) -> None:
        self.free_grad_in_param_list(self.bit16_groups[index])
        self._release_preflattened_grad_buffers(index)
        self.averaged_gradients[index] = self.all_grad_tensors[index] = None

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

    # Checkpoints and `safe_get_*`.

    def _link_all_hp_params(self) -> None:
        super()._link_all_hp_params()
        accessors.install(self, self.bit16_groups)

    def load_state_dict(self, state_dict_list: Any, *args: Any, **kwargs: Any) -> None:
        if any(each and INTERLEAVED in each for each in state_dict_list or ()):
            state_dict_list = in_stock_order(state_dict_list, Wire(self.engine, overlaps=False))
        super().load_state_dict(state_dict_list, *args, **kwargs)
        if self.has_8_bit_moments:  # which drops DeepSpeed's views of the loaded values
            self._relink_hp_params_optimizer_state()
