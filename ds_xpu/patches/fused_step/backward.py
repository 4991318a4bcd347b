"""Spares the backward pass of ZeRO-1 and ZeRO-2 copies that change no value.

DeepSpeed copies each gradient into a bucket, averages the bucket, and copies this rank's part into
a new buffer of a partition's size. With accumulation, it adds that buffer to the first one.
"""

from itertools import chain
from typing import Any

import torch
from deepspeed import comm as dist
from torch import Tensor


class Backward:
    def __init__(self, zero: Any) -> None:
        if zero.use_separate_grad_accum:  # that path has one buffer, of a wider type
            return
        self._zero = zero
        self._places = {
            id(param): (group, position)
            for group, params in enumerate(zero.params_in_partition)
            for position, param in enumerate(params)
        }
        self._stock_copy = zero.copy_grads_in_partition
        self._stock_collect = zero.get_all_grad_tensors
        zero.copy_grads_in_partition = self._keep_averaged
        zero.get_all_grad_tensors = self._collect
        if _averaging_changes_nothing(zero):
            zero.contiguous_gradients = False  # so no bucket is allocated
            zero.reduce_independent_p_g_buckets_and_remove_grads = self._keep_in_place
            self._stock_finish = zero.independent_gradient_partition_epilogue
            zero.independent_gradient_partition_epilogue = self._separate_and_finish

    def _keep_averaged(self, param: Tensor, group: int | None = None) -> None:
        if not self._add_to_sum(param):
            self._stock_copy(param, group)

    def _keep_in_place(self, param: Any, group: int) -> None:
        # The first hook is DeepSpeed's. Any other must still find the gradient.
        watched = len(param._post_accumulate_grad_hooks or ()) > 1
        if getattr(param, "ds_grad_is_ready", True) and not watched:
            self._add_to_sum(param)

    def _separate_and_finish(self) -> None:
        """Autograd may give two parameters one gradient's memory, as for `a.view(-1) + b.view(-1)`.

        With no bucket to part them, their sums would overlap and count later passes twice.
        """
        seen = set()
        for param in chain(*self._zero.params_in_partition):
            if param.grad is not None:
                address = param.grad.untyped_storage().data_ptr()
                if address in seen:
                    param.grad = param.grad.clone()
                seen.add(address)
        self._stock_finish()

    def _collect(self, params: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """The first pass's gradients, which become the sums. Later passes leave nothing to add."""
        if not params or self._sum_of(params[0]) is None:
            return self._stock_collect(params, dtype)
        for param in params:
            self._add_to_sum(param)
        return []

    def _add_to_sum(self, param: Tensor) -> bool:
        total = self._sum_of(param)
        if total is not None and param.grad is not None:
            total.add_(param.grad)
            param.grad = None
        return total is not None

    def _sum_of(self, param: Tensor) -> Tensor | None:
        group, position = self._places.get(id(param), (None, 0))
        sums = self._zero.all_grad_tensors.get(group)
        return None if sums is None else sums[position]


def _averaging_changes_nothing(zero: Any) -> bool:
    lossless = zero.communication_data_type in (zero.dtype, torch.float32)
    alone = dist.get_world_size(group=zero.dp_process_group) == 1
    return alone and lossless and not zero.torch_autocast_enabled
