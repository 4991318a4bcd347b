"""`safe_get_*` and `safe_set_*` below ZeRO-3, which call methods of the parameter.

They work on the pieces that this rank holds, in whichever order. So setting needs no other rank.
"""

import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from deepspeed import comm as dist
from torch import Tensor

from ds_xpu.zero.eight_bit.fragments import decoded, names_moment

_GRADIENT = object()


class Fragment(NamedTuple):
    """A run of a parameter's elements in this rank's partition."""

    held_at: int
    start: int  # in the parameter
    size: int

    def held(self, partition: Tensor) -> Tensor:
        return partition.data.narrow(0, self.held_at, self.size)

    def of(self, whole: Tensor) -> Tensor:
        return whole.data.reshape(-1).narrow(0, self.start, self.size)


def stock_fragments(param: Any) -> list[Fragment]:
    """In DeepSpeed's order, a rank holds one run of a parameter or none."""
    if (mapping := param._hp_mapping) is None:
        return []
    held, whole = mapping.hp_fragment_address, mapping.lp_fragment_address
    return [Fragment(held.start, whole.start, whole.numel)]


def install(wrapper: Any, groups: list[list[Any]], with_gradients: bool = False) -> None:
    wrapper = weakref.proxy(wrapper)
    for index, params in enumerate(groups):
        for param in params:
            get, put = (partial(each, wrapper, index, param) for each in (_get, _set))
            param.get_full_hp_param, param.set_full_hp_param = get, put
            if with_gradients:
                param.get_full_hp_grad = partial(get, _GRADIENT)
                param.set_full_hp_grad = partial(put, optim_state_key=_GRADIENT)


def _get(wrapper: Any, index: int, param: Any, optim_state_key: Any = None) -> Tensor:
    if optim_state_key is _GRADIENT:
        wrapper.complete_gradients()
    elif optim_state_key is None:
        wrapper.adopt_edits_now()
    whole = torch.zeros(param.shape, dtype=torch.float32, device=param.device)
    for fragment, held in _held(wrapper, index, param, optim_state_key, write=False):
        fragment.of(whole).copy_(held)
    dist.all_reduce(whole, group=param._dp_group)
    return whole


def _set(wrapper: Any, index: int, param: Any, value: Tensor, optim_state_key: Any = None) -> None:
    if value.numel() != param.numel():
        raise ValueError(f"The value has {value.numel()} elements, not {param.numel()}.")
    if optim_state_key is _GRADIENT:
        wrapper.drop_unsent_gradient(param)
    for fragment, held in _held(wrapper, index, param, optim_state_key, write=True):
        held.copy_(fragment.of(value))
    if optim_state_key is None:  # DeepSpeed would leave the model with the old weights
        param.data.copy_(value.reshape(param.shape))


def _held(
    wrapper: Any, index: int, param: Any, key: Any, write: bool
) -> Iterator[tuple[Fragment, Tensor]]:
    """Yields each fragment with its values: the master's, a moment's or the gradient's."""
    master = wrapper.masters[index]
    if key is _GRADIENT:
        sums = wrapper.gradient_of_group(index)
        yield from ((f, f.held(sums)) for f in wrapper.fragments(index, param, "gradients"))
    elif key is None:
        yield from ((f, f.held(master)) for f in wrapper.fragments(index, param, "masters"))
    elif wrapper.has_8_bit_moments and names_moment(key, param):
        for each in wrapper.fragments(index, param, "moments"):
            with decoded(wrapper.optimizer, master, each.held_at, each.size, write) as moments:
                yield each, moments[key]
    else:
        state = wrapper.optimizer.state.get(master, {}).get(key)
        if getattr(state, "shape", None) != master.shape:
            raise ValueError(f"{key} not found in optimizer state fragment")
        yield from ((f, f.held(state)) for f in wrapper.fragments(index, param, "moments"))
