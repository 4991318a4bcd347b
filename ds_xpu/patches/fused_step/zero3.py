"""The fused step of ZeRO-3: DeepSpeed's own `step`, with the methods that it calls replaced."""

import math
from collections import defaultdict
from typing import Any

import torch
from deepspeed.runtime.utils import is_model_parallel_parameter
from deepspeed.runtime.zero.utils import get_norm_dtype
from torch import Tensor

from ds_xpu.patches.frame.patch import swapped
from ds_xpu.patches.fused_step import norm
from ds_xpu.patches.fused_step.update import Shard, update


class Zero3Step:
    def __init__(self, zero: Any) -> None:
        self._zero = zero
        self._norm_dtype = get_norm_dtype()
        self._norm = 0.0
        # An overflow shows as an invalid norm, and the kernel reads and scales the gradients.
        zero.check_overflow = _nothing
        zero._prepare_fp32_grad_for_sub_group = zero.unscale_and_clip_grads = _nothing
        zero._get_norm_groups = self._read
        zero._optimizer_step = self._update
        zero._reassign_or_swap_out_partitioned_parameters = self._finish
        self._stock_step, zero.step = zero.step, self._step
        self._drop_gathered_weights = zero._partition_all_parameters

    def _step(self, closure: object = None) -> None:
        """DeepSpeed starts by dropping the gathered weights, for milliseconds of host time.

        That writes nothing, so here it is done later, while the device runs the update.
        """
        with swapped(self._zero, "_partition_all_parameters", _nothing):
            self._stock_step(closure)
        if self._zero.overflow:
            self._drop_gathered_weights()

    def _read(self) -> list[Tensor]:
        zero = self._zero
        counted: dict[norm.Scope, list[Tensor]] = defaultdict(list)
        copies: list[Tensor] = []
        for index, params in enumerate(zero.fp16_groups):
            partition_group = zero._get_param_partition_group(params[0])
            distinct = zero._grad_norm_counts_every_rank(params, partition_group)
            model_group = None if distinct else zero.model_parallel_group
            ours = counted[partition_group, model_group, zero._autoep_expert_parallel_group(params)]
            counts_all = distinct or zero.model_parallel_rank == 0
            for param, grad in zip(params, zero.averaged_gradients[index], strict=True):
                (ours if counts_all or is_model_parallel_parameter(param) else copies).append(grad)

        everywhere = (zero.dp_process_group, zero.model_parallel_group, None)
        reading = norm.read_gradients(
            counted,
            copies,
            everywhere if zero.dtype == torch.float16 else None,
            # ZeRO-3 alone keeps the square in fp64, where the device has that.
            math.inf if self._norm_dtype == torch.float64 else norm.FP32_NORM_LIMIT,
        )
        self._norm = math.inf if reading.overflow else reading.norm
        # On the host, so that `step` does not wait again when it looks at the value.
        return [torch.tensor(self._norm, dtype=torch.float64, device="cpu")]

    def _update(self, index: int) -> None:
        zero = self._zero
        group = zero.optimizer.param_groups[zero.sub_group_to_group_id[index]]
        master = zero.fp32_partitioned_groups_flat[index]
        weight = zero.fp16_partitioned_groups_flat[index]
        shard = Shard(group, master, zero.averaged_gradients[index], weight)
        scale = norm.grad_scale(self._norm, zero.loss_scale, zero.clip_grad)
        group["params"] = [master]  # hooks are shown one sub-group at a time
        try:
            update(zero.optimizer, [shard], scale)
        finally:
            group["params"] = []

    def _finish(self, index: int) -> None:
        zero = self._zero
        zero.averaged_gradients[index] = None
        zero._unflatten_partitioned_parameters(index)
        if index == len(zero.fp16_groups) - 1:
            self._drop_gathered_weights()
            zero._global_grad_norm = norm.as_tensor(self._norm / zero.loss_scale, self._norm_dtype)


def _nothing(*_: object, **__: object) -> None:
    pass
