"""Makes `safe_get_full_optimizer_state` and its kin read and write values, never codes.

DeepSpeed does the gathering and slicing. It is lent a decoded copy of one parameter's part.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeGuard

from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from torch import Tensor

from ds_xpu.optim.moments import TORCH_NAMES
from ds_xpu.patches.adamw8bit.spans import decoded

# Takes a parameter, the moment's name, and whether to encode the copy again afterwards.
Lender = Callable[[Any, str, bool], Any]


def show_values(wrapper: Any) -> None:
    if isinstance(wrapper, DeepSpeedZeroOptimizer_Stage3):
        lend = partial(_lend_to_zero3, wrapper)
        for name in ("get_full_hp_param", "get_local_fp32_param"):
            setattr(wrapper, name, partial(_get, lend, getattr(wrapper, name)))
        for name in ("set_full_hp_param", "set_local_hp_param"):
            setattr(wrapper, name, partial(_set, lend, getattr(wrapper, name)))
        return

    link = wrapper._link_all_hp_params

    def link_and_adapt() -> None:
        link()
        groups = getattr(wrapper, "bit16_groups", None) or wrapper.bf16_groups
        for group, params in zip(wrapper.optimizer.param_groups, groups, strict=True):
            for param in params:
                _adapt(param, partial(_lend_to_mapping, wrapper.optimizer, *group["params"]))

    wrapper._link_all_hp_params = link_and_adapt
    link_and_adapt()


def _adapt(param: Any, lend: Lender) -> None:
    """Below ZeRO-3 the methods are each parameter's own."""
    get, put = param.get_full_hp_param, param.set_full_hp_param
    param.get_full_hp_param = partial(_get, lend, lambda _, key: get(key), param)
    param.set_full_hp_param = lambda value, optim_state_key=None: _set(
        lend, lambda value, _, key: put(value, key), value, param, optim_state_key
    )


def _get(lend: Lender, stock: Any, param: Any, optim_state_key: str | None = None) -> Any:
    if not _names_moment(optim_state_key, param):
        return stock(param, optim_state_key)
    with lend(param, optim_state_key, False):
        return stock(param, optim_state_key)


def _set(
    lend: Lender, stock: Any, value: Tensor, param: Any, optim_state_key: str | None = None
) -> None:
    if not _names_moment(optim_state_key, param):
        return stock(value, param, optim_state_key)
    with lend(param, optim_state_key, True):
        return stock(value, param, optim_state_key)


def _names_moment(key: str | None, param: Tensor) -> TypeGuard[str]:
    if key is not None and key not in TORCH_NAMES:
        raise ValueError(f"AdamW8bit's state is {' and '.join(TORCH_NAMES)}, not {key!r}.")
    return key is not None and param.requires_grad


@contextmanager
def _lend_to_zero3(zero: Any, param: Any, key: str, write: bool) -> Iterator[None]:
    index, start, count = zero.grad_position[zero.get_param_id(param)]
    master = zero.fp32_partitioned_groups_flat[index]
    with decoded(zero.optimizer, master, start, count, write) as moments:
        zero._get_fp32_opt_state_partition = lambda *_, **__: (moments[key], index)
        try:
            yield
        finally:
            del zero._get_fp32_opt_state_partition


@contextmanager
def _lend_to_mapping(
    optimizer: Any, master: Tensor, param: Any, key: str, write: bool
) -> Iterator[None]:
    if (mapping := param._hp_mapping) is None:  # other ranks own all of it
        yield
        return
    place = mapping.hp_fragment_address
    with decoded(optimizer, master, place.start, place.numel, write) as moments:
        linked, mapping.optim_fragment = mapping.optim_fragment, moments
        try:
            yield
        finally:
            mapping.optim_fragment = linked
