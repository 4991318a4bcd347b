"""Where a rank sums its share of the gradients, from one update to the next."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ds_xpu.ops.optimizers.square_sums import square_sums
from ds_xpu.zero.step.norm import current_device


class Sums:
    """On the device."""

    def __init__(self) -> None:
        self.written: set[int] = set()  # the buckets that hold this step's values

    def add(self, bucket: int, targets: Sequence[Tensor], values: Tensor) -> None:
        """`values` are flat, and cover the targets end to end."""
        write = torch._foreach_add_ if bucket in self.written else torch._foreach_copy_
        write(list(targets), values.split(list(map(Tensor.numel, targets))))
        self.written.add(bucket)

    def zero(self, bucket: int, targets: Sequence[Tensor]) -> None:
        torch._foreach_zero_(list(targets))
        self.written.add(bucket)

    def square_sums(self, tensors: Sequence[Tensor]) -> Tensor:
        """Of `tensors`, which are all the targets."""
        return square_sums(tensors, current_device())

    def expose(self) -> None:
        """The script is about to read or change the sums."""

    def clear(self) -> None:
        self.written.clear()
