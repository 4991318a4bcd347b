"""Weights that the script sets after `initialize`. The next update would overwrite them."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ds_xpu.zero.step.readings import Readings

_SAMPLES = 4096
_WIDEST_STRIDE = 1021  # under the length of a large model's shortest tensors
_COMPARED_AT_ONCE = 1 << 22


class Edits:
    """Notices them by torch's version counters, and by a sample for writes through `.data`."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Until the next `remember`, any weight may have been set."""
        self._marks: list[tuple[int, int]] | None = None
        self._sample: Tensor | None = None

    def remember(self, params: Iterable[Tensor], sampled: Sequence[Tensor]) -> None:
        self._marks, self._sample = _marks(params), _sample(sampled)

    def if_any(
        self,
        params: Iterable[Tensor],
        sampled: Sequence[Tensor],
        readings: Readings,
        then: Callable[[], None],
    ) -> None:
        if _marks(params) != self._marks:
            then()
        elif self._sample is not None:
            differs = torch.ne(_sample(sampled), self._sample).any()
            readings.ask(differs, lambda found: then() if found[0] else None)


def _marks(params: Iterable[Tensor]) -> list[tuple[int, int]]:
    return [(param._version, param.data_ptr()) for param in params]


def _sample(tensors: Sequence[Tensor]) -> Any:
    if not tensors:
        return None
    stride = min(sum(map(Tensor.numel, tensors)) // _SAMPLES | 1, _WIDEST_STRIDE)
    values = torch.cat([tensor.data.reshape(-1)[::stride] for tensor in tensors])
    return values.view(torch.uint8)  # As a number, a NaN would differ from itself.


def adopt(master: Tensor, weight: Tensor) -> None:
    """Where the weight is no longer the master rounded, it becomes the master."""
    if master.data_ptr() == weight.data_ptr():
        return
    parts = (torch.atleast_1d(each.data).split(_COMPARED_AT_ONCE) for each in (master, weight))
    for ours, theirs in zip(*parts, strict=True):
        theirs = theirs.to(ours.device)
        torch.where(ours.to(theirs.dtype) == theirs, ours, theirs.to(ours.dtype), out=ours)


def return_moved(params: Iterable[Tensor], starts: Iterable[int], flat: Tensor) -> None:
    """Parameters are views of the flat weights, until a script assigns to their `.data`."""
    for param, start in zip(params, starts, strict=False):
        if param.data_ptr() != flat.data_ptr() + start * flat.itemsize:
            param.data = (
                flat.data[start : start + param.numel()].view(param.shape).copy_(param.data)
            )


def wrap_accessors(param: Any, wrapper: Any) -> None:
    """For `safe_get_*` and `safe_set_*` below ZeRO-3, which call methods of the parameter."""
    stock_get, stock_set = param.get_full_hp_param, param.set_full_hp_param
    wrapper = weakref.proxy(wrapper)

    def get(optim_state_key: str | None = None) -> Tensor:
        wrapper.settle(["moments" if optim_state_key else "masters"])
        return stock_get(optim_state_key)

    def put(value: Tensor, optim_state_key: str | None = None) -> None:
        wrapper.settle(["moments" if optim_state_key else "masters"])
        stock_set(value, optim_state_key)
        if optim_state_key is None:  # DeepSpeed would leave the model with the old weights
            param.data.copy_(value.reshape(param.shape))

    def settling(stock: Callable[..., Any], *value: Tensor) -> Any:
        wrapper.settle(["gradients"])
        return stock(*value)

    param.get_full_hp_param, param.set_full_hp_param = get, put
    for name in ("get_full_hp_grad", "set_full_hp_grad"):
        setattr(param, name, partial(settling, getattr(param, name)))
