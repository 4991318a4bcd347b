"""An optimizer's lists of tensors, checked to match one another."""

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter

import torch
from torch import Tensor

from ds_xpu.ops.checks import FLOAT_NAMES, check_tensor

_DTYPE = attrgetter("dtype")


class TensorLists:
    """Parameters first, then their gradients and moments."""

    def __init__(self, **lists: Sequence[Tensor]) -> None:
        self.lists = list(lists.values())
        self.params = self.lists[0]
        if any(len(tensors) != len(self.params) for tensors in self.lists):
            lengths = ", ".join(f"{len(tensors)} {name}" for name, tensors in lists.items())
            raise ValueError(f"the lists must be equally long, but there are {lengths}")
        if not self.params:
            return
        check_tensor(f"{next(iter(lists))}[0]", self.params[0], FLOAT_NAMES)
        self.dtype, self.device = self.params[0].dtype, self.params[0].device
        every = list(chain(*self.lists))
        if not self._read_plain(every):
            self._check_one_by_one(lists)

    def _read_plain(self, every: list[Tensor]) -> bool:
        """Reads sizes and addresses, and says whether all is contiguous and matching.

        Reading attributes is most of a step's host time, so these loops all run in C.
        """
        try:
            sizes = list(map(Tensor.numel, every))
            self.sizes = sizes[: len(self.params)]
            self.addresses = list(map(Tensor.data_ptr, every))
        except (TypeError, RuntimeError):  # not tensors, or not dense ones
            return False
        return (
            set(map(_DTYPE, every)) == {self.dtype}
            # The index will do: torch has one kind of GPU, and meta tensors have no address.
            and len(set(map(Tensor.get_device, every))) == 1
            and sizes == self.sizes * len(self.lists)
            and all(map(Tensor.is_contiguous, every))
            and all(self.addresses)
        )

    def _check_one_by_one(self, lists: dict[str, Sequence[Tensor]]) -> None:
        for name, tensors in lists.items():
            for index, (tensor, param) in enumerate(zip(tensors, self.params, strict=True)):
                check_tensor(f"{name}[{index}]", tensor, [self.dtype], self.device)
                check_pairs_with(f"{name}[{index}]", tensor, param)

    def mark_written(self) -> None:
        """Lets autograd notice a backward pass through weights that have since changed."""
        torch.autograd.graph.increment_version(self.params)


def check_pairs_with(name: str, tensor: Tensor, param: Tensor) -> None:
    """Kernels pair elements by their place in memory, so the layouts must be gapless and equal."""
    if tensor.numel() != param.numel():
        raise ValueError(f"{name} has {tensor.numel()} elements, but its parameter {param.numel()}")
    if tensor.is_contiguous() and param.is_contiguous():
        return
    slowest_first = sorted(range(param.dim()), key=param.stride, reverse=True)
    if tensor.shape != param.shape or not tensor.permute(slowest_first).is_contiguous():
        raise ValueError(
            f"{name} has strides {tensor.stride()}, but must lie in memory without gaps and in "
            f"the order of its parameter, whose strides are {param.stride()}"
        )
