"""Gradients leave for the host as they are made, and their norm is taken on the way."""

from collections.abc import Sequence

import torch
from deepspeed.accelerator import get_accelerator
from torch import Tensor

from ds_xpu.ops.optimizers.square_sums import square_sums
from ds_xpu.runtime.host_memory import on_device, transfer
from ds_xpu.zero.reduction.sums import Sums
from ds_xpu.zero.step.norm import current_device
from ds_xpu.zero.wire.buckets import BUCKETS_ON_THE_WAY, LARGEST_BUCKET
from ds_xpu.zero.wire.side_stream import SideStream, wait


class HostSums(Sums):
    def __init__(self) -> None:
        super().__init__()
        self._device = current_device()
        self._down = SideStream(overlaps=True, depth=BUCKETS_ON_THE_WAY)
        self._squares: dict[int, Tensor] = {}
        self._landed: dict[int, object] = {}  # each bucket's event
        self._is_exposed = False

    def add(self, bucket: int, targets: Sequence[Tensor], values: Tensor) -> None:
        parts = list(zip(targets, values.split(list(map(Tensor.numel, targets))), strict=True))
        if bucket in self.written:
            wait(self._landed.get(bucket))
            for target, part in parts:
                part.add_(on_device(target, self._device))
        self.written.add(bucket)
        self._squares[bucket] = square_sums([values], self._device)
        self._landed[bucket] = self._down.run(lambda: [transfer(*each) for each in parts], values)

    def square_sums(self, tensors: Sequence[Tensor]) -> Tensor:
        self._down.join()
        sums = [square_sums([], self._device), *self._squares.values()]
        if self._is_exposed:  # the script may have changed them
            parts = (part for tensor in tensors for part in tensor.split(LARGEST_BUCKET))
            sums = [square_sums([on_device(part, self._device)], self._device) for part in parts]
        return torch.stack(sums).sum(0)

    def expose(self) -> None:
        get_accelerator().synchronize()
        self._is_exposed = True

    def zero(self, bucket: int, targets: Sequence[Tensor]) -> None:
        """Through the device, and so after any discarded copy that is still on its way."""

        def send_zeros() -> None:
            for target in targets:
                transfer(target, torch.zeros_like(target, device=self._device))

        self.written.add(bucket)
        self._landed[bucket] = self._down.run(send_zeros)

    def clear(self) -> None:
        super().clear()
        self._squares.clear()
        self._is_exposed = False
