"""DeepSpeed's reduction, and two variants that spare it copies. `../route.py` picks one."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ds_xpu.zero.upstream import StockStage12


class Reduction:
    """DeepSpeed's own: copy gradients into a bucket, all-reduce it, and keep this rank's part."""

    def __init__(self, zero: StockStage12) -> None:
        self._zero = zero

    def add(self, param: Tensor, group: int) -> None:
        """The parameter's gradient is ready."""
        StockStage12.reduce_independent_p_g_buckets_and_remove_grads(self._zero, param, group)

    def keep(self, param: Tensor, group: int | None) -> None:
        """The gradient is averaged, and reaches into this rank's partition."""
        StockStage12.copy_grads_in_partition(self._zero, param, group)

    def collect(self, params: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """This pass's gradients, which DeepSpeed adds to those of the earlier passes."""
        return StockStage12.get_all_grad_tensors(self._zero, params, dtype)

    def finish(self) -> None:
        """The backward pass is over. On a boundary, this fills `averaged_gradients`."""
        StockStage12.independent_gradient_partition_epilogue(self._zero)


class SummedInPlace(Reduction):
    """Adds later passes' gradients straight to the first's, with no buffer in between."""

    def __init__(self, zero: StockStage12) -> None:
        super().__init__(zero)
        self._places = {
            id(param): (group, position)
            for group, params in enumerate(zero.params_in_partition)
            for position, param in enumerate(params)
        }

    def keep(self, param: Tensor, group: int | None) -> None:
        if not self._add_to_sum(param):
            super().keep(param, group)

    def collect(self, params: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
        if not params or self._sum_of(params[0]) is None:
            return super().collect(params, dtype)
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
        group, position = self._places.get(id(param), (-1, 0))
        sums = self._zero.all_grad_tensors.get(group)
        return None if sums is None else sums[position]


class OneRank(SummedInPlace):
    """With nobody to average with, gradients stay where autograd made them."""

    def __init__(self, zero: StockStage12) -> None:
        super().__init__(zero)
        zero.contiguous_gradients = False  # so no bucket is allocated

    def add(self, param: Any, group: int) -> None:
        # The first hook is DeepSpeed's. Any other must still find the gradient.
        watched = len(param._post_accumulate_grad_hooks or ()) > 1
        if getattr(param, "ds_grad_is_ready", True) and not watched:
            self._add_to_sum(param)

    def finish(self) -> None:
        # Autograd may give two parameters one gradient's memory, as for `a.view(-1) + b.view(-1)`.
        # With no bucket to separate them, their sums would overlap and count later passes twice.
        seen = set()
        for param in chain(*self._zero.params_in_partition):
            if param.grad is not None:
                address = param.grad.untyped_storage().data_ptr()
                if address in seen:
                    param.grad = param.grad.clone()
                seen.add(address)
        super().finish()
