"""Weights that the script sets after `initialize`. The next update would overwrite them."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from ds_xpu.ops.optimizers.checksum import checksum
from ds_xpu.zero.step.norm import current_device
from ds_xpu.zero.step.readback import Readback

_COMPARED_AT_ONCE = 1 << 22


class Edits:
    """Notices them by torch's version counters, and by a checksum for writes through `.data`."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Until the next `remember`, any weight may have been set."""
        self._marks: list[tuple[int, int]] | None = None
        self._checksum: Tensor | None = None

    def remember(self, params: Iterable[Tensor], weights: Sequence[Tensor]) -> None:
        self._marks = _marks(params)
        self._checksum = checksum(weights, current_device()) if weights else None

    def if_any(
        self,
        params: Iterable[Tensor],
        weights: Sequence[Tensor],
        readback: Readback,
        then: Callable[[], None],
    ) -> None:
        """Calls `then` if a weight may have been set: now, or when `readback` is read."""
        if _marks(params) != self._marks or (bool(weights) and self._checksum is None):
            then()
        elif weights and self._checksum is not None:
            differs = checksum(weights, self._checksum.device) != self._checksum
            readback.ask(differs, lambda found: then() if found[0] else None)


def _marks(params: Iterable[Tensor]) -> list[tuple[int, int]]:
    return [(param._version, param.data_ptr()) for param in params]


def adopt(master: Tensor, weight: Tensor, unedited: Tensor | None = None) -> None:
    """Copies to the master each element of the weight that differs from `unedited`.

    By default that is the master, rounded.
    """
    if master.data_ptr() == weight.data_ptr():
        return
    tensors = master, weight, master if unedited is None else unedited
    parts = (torch.atleast_1d(each.data).split(_COMPARED_AT_ONCE) for each in tensors)
    for ours, now, before in zip(*parts, strict=True):
        now = now.to(ours.device)
        is_unedited = before.to(ours.device, now.dtype) == now
        torch.where(is_unedited, ours, now.to(ours.dtype), out=ours)


def return_moved(params: Iterable[Tensor], starts: Iterable[int], flat: Tensor) -> None:
    """Makes each parameter a view of the flat weights again, if the script assigned its `.data`."""
    for param, start in zip(params, starts, strict=False):
        if param.data_ptr() != flat.data_ptr() + start * flat.itemsize:
            param.data = (
                flat.data[start : start + param.numel()].view(param.shape).copy_(param.data)
            )
