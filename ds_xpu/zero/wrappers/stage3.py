"""What the wrappers for ZeRO-3 share. Each subclass has its own way to gather and reduce."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from deepspeed import comm as dist
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.runtime.zero.stage3 import OPTIMIZER_STEP_TIMER
from deepspeed.runtime.zero.utils import get_norm_dtype
from torch import Tensor

from ds_xpu.zero import upstream
from ds_xpu.zero.allocator import make_room_for_a_lasting_tensor
from ds_xpu.zero.changes.edits import adopt
from ds_xpu.zero.eight_bit.fragments import decoded, names_moment
from ds_xpu.zero.route import Route
from ds_xpu.zero.step import norm
from ds_xpu.zero.step.update import Shard, update
from ds_xpu.zero.wrappers.wrapper import Wrapper, timed


class Stage3(Wrapper, upstream.StockStage3):
    def __init__(self, engine: Any, route: Route, *args: Any, **kwargs: Any) -> None:
        self._norm_dtype = get_norm_dtype()
        # ZeRO-3 alone keeps the square in fp64, where the device has that.
        self._norm_limit = math.inf if self._norm_dtype == torch.float64 else norm.FP32_NORM_LIMIT
        self._lent_moments: dict[str, Tensor] | None = None
        make_room_for_a_lasting_tensor()
        super().__init__(engine, route, *args, **kwargs)

    # Gradients. DeepSpeed cannot set those of a parameter whose size the ranks do not divide.

    def set_fp32_grad_for_param(self, value: Tensor, param: Any) -> None:
        super().set_fp32_grad_for_param(_padded(value, param), param)

    def update_fp32_grad_for_param_vectorized(self, update_func: Any, param_list: Any) -> None:
        super().update_fp32_grad_for_param_vectorized(
            lambda grad, param: _padded(update_func(grad, param), param), param_list
        )

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Unlike the engine's, this one starts the sum anew in stock DeepSpeed too."""
        if self._last_backward == self.engine.micro_steps:
            self.discard_gradients()
        super().zero_grad(set_to_none)

    def discard_gradients(self) -> None:
        if self.backward_is_unfinished:
            self.parameter_offload.abandon_pass()
        for param in chain(*self.fp16_groups):
            param.grad = None  # DeepSpeed would name a stream for it, which host devices lack
        super().discard_gradients()

    # The step.

    def fused_step(self) -> None:
        self._pre_step()
        scaled_norm = self._scaled_norm()
        self.overflow = scaled_norm == math.inf
        if self._loss_scale_update_and_overflow_cleanup():
            self._partition_all_parameters()
            return
        scale = norm.grad_scale(scaled_norm, self.loss_scale, self.clip_grad)
        with timed(self.timers, OPTIMIZER_STEP_TIMER):
            self.zero_grad()
            if not self.optimizer.state:  # the moments are made now
                make_room_for_a_lasting_tensor()
            for index in range(len(self.fp16_groups)):
                self._update_sub_group(index, scale)
        # This takes milliseconds of host time, so it is done while the device runs the update.
        self._partition_all_parameters()
        self._global_grad_norm = norm.as_tensor(scaled_norm / self.loss_scale, self._norm_dtype)
        self._post_step({OPTIMIZER_STEP_TIMER})

    def _scaled_norm(self) -> float:
        """inf if the step is to be skipped."""
        raise NotImplementedError

    def _update_sub_group(self, index: int, scale: float) -> None:
        group = self.optimizer.param_groups[self.sub_group_to_group_id[index]]
        master = self.fp32_partitioned_groups_flat[index]
        weight = self.fp16_partitioned_groups_flat[index]
        group["params"] = [master]  # hooks are shown one sub-group at a time
        try:
            self._update(index, Shard(group, master, self.averaged_gradients[index], weight), scale)
        finally:
            group["params"] = []
        self.averaged_gradients[index] = None
        self._unflatten_partitioned_parameters(index)

    def _update(self, index: int, shard: Shard, scale: float) -> None:
        update(self.optimizer, [shard], scale)

    def _post_step(self, timer_names: set[str]) -> None:
        self.restore_frozen()
        self._gather_persistent()
        super()._post_step(timer_names)

    def _gather_persistent(self) -> None:
        """DeepSpeed gathers whichever persistent weights are missing after this."""

    # Weights that the script sets or freezes.

    def weights_of(self, param: Any) -> Tensor:
        if param.ds_tensor.final_location == "nvme":
            raise RuntimeError(
                f"{self.engine.param_names[param]} was frozen after deepspeed.initialize, and with "
                "its weights on NVMe it would go on moving. Call deepspeed.initialize again."
            )
        return param.ds_tensor.detach()

    def restore_frozen(self) -> None:
        if self.freezing.restore():
            Stage3.adopt_edits(self)

    def watched_weights(self) -> tuple[Iterable[Tensor], Sequence[Tensor]]:
        if self.swap_optimizer or self.params_in_nvme_and_cpu:
            return (), ()  # reading the swap files at every step would cost too much
        return (param.ds_tensor for param in chain(*self.fp16_groups)), ()

    def adopt_edits(self) -> None:
        pairs = self.fp32_partitioned_groups_flat, self.fp16_partitioned_groups_flat
        for master, weight in zip(*pairs, strict=True):
            if weight is not None and weight.shape == master.shape:  # else it is swapped out
                adopt(master, weight)

    def _set_weights(self, value: Tensor, param: Any) -> None:
        """`safe_set_*` would leave the model with the old weights."""
        if param.requires_grad and param.ds_tensor.numel() == value.numel():
            param.ds_tensor.data.copy_(value.flatten())
            self.parameter_offload.partition_changed(param)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._partition_all_parameters()  # or the model would go on with the gathered weights
        super().load_state_dict(*args, **kwargs)

    # 8-bit moments, as values for `safe_get_full_optimizer_state` and its kin.

    def _get_fp32_opt_state_partition(
        self, param: Any, release_swap_buffers: bool, optim_state_key: str | None = None
    ) -> tuple[Tensor, int]:
        self.adopt_edits_now()
        if not (
            self.has_8_bit_moments and optim_state_key and names_moment(optim_state_key, param)
        ):
            return super()._get_fp32_opt_state_partition(
                param, release_swap_buffers, optim_state_key
            )
        index = self.grad_position[self.get_param_id(param)][0]
        if self._lent_moments is not None:
            return self._lent_moments[optim_state_key], index
        with self._decoded(param, write=False) as moments:
            return moments[optim_state_key], index

    def set_full_hp_param(self, value: Tensor, param: Any, optim_state_key: Any = None) -> None:
        size, rank = param.partition_numel(), dist.get_rank(self._get_param_partition_group(param))
        self.set_local_hp_param(_padded(value, param)[size * rank :][:size], param, optim_state_key)
        if optim_state_key is None and param.ds_status is ZeroParamStatus.AVAILABLE:
            param.data.copy_(value.reshape(param.ds_shape))

    def set_local_hp_param(self, value: Tensor, param: Any, optim_state_key: Any = None) -> None:
        with self._lending(param, optim_state_key):
            super().set_local_hp_param(value, param, optim_state_key)
        if optim_state_key is None:
            self._set_weights(value, param)

    @contextmanager
    def _lending(self, param: Any, key: str | None) -> Iterator[None]:
        """DeepSpeed writes into a decoded copy, which is then encoded again."""
        if not (self.has_8_bit_moments and names_moment(key, param)):
            yield
            return
        try:
            with self._decoded(param, write=True) as self._lent_moments:
                yield
        finally:
            self._lent_moments = None

    def _decoded(self, param: Any, write: bool) -> Any:
        index, start, count = self.grad_position[self.get_param_id(param)]
        return decoded(
            self.optimizer, self.fp32_partitioned_groups_flat[index], start, count, write
        )


def _padded(whole: Tensor, param: Any) -> Tensor:
    """Flat, and as long as all ranks' partitions together."""
    if whole.numel() != param.ds_numel:
        raise ValueError(f"The value has {whole.numel()} elements, not {param.ds_numel}.")
    return torch.nn.functional.pad(whole.flatten(), (0, param.ds_numel_aligned - param.ds_numel))
