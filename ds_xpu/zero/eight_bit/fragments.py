"""Lets `safe_get_full_optimizer_state` and its kin read and write values, never codes.

DeepSpeed does the gathering and slicing. It is lent a decoded copy of one parameter's part, since
the whole partition's would take more memory than training does.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from ds_xpu.ops.optimizers import block_moments
from ds_xpu.optim.moments import TORCH_NAMES, EightBitMoments


@contextmanager
def decoded(
    optimizer: Any, master: Tensor, start: int, count: int, write: bool = False
) -> Iterator[dict[str, Tensor]]:
    """Yields the values by torch's names. With `write`, they are encoded again afterwards."""
    state = optimizer.state.get(master)
    if not state:
        raise ValueError("AdamW8bit has no moments before its first step.")
    first, skipped = divmod(start, block_moments.BLOCK_SIZE)
    blocks = slice(first, -(-(start + count) // block_moments.BLOCK_SIZE))
    codes, scales = (state[name][blocks] for name in EightBitMoments.names)
    moments = block_moments.decode(codes, scales, codes.numel())
    spans = (moment[skipped : skipped + count] for moment in moments)
    yield dict(zip(TORCH_NAMES, spans, strict=True))
    if write:
        block_moments.encode(*moments, codes, scales)


def names_moment(key: str | None, param: Tensor) -> bool:
    if key is not None and key not in TORCH_NAMES:
        raise ValueError(f"AdamW8bit's state is {' and '.join(TORCH_NAMES)}, not {key!r}.")
    return key is not None and param.requires_grad


def show_values(optimizer: Any, groups: list[list[Any]], masters: list[Tensor]) -> None:
    """Below ZeRO-3, where DeepSpeed gives each parameter methods of its own."""
    for params, master in zip(groups, masters, strict=True):
        for param in params:
            _show_values_of(param, optimizer, master)


def _show_values_of(param: Any, optimizer: Any, master: Tensor) -> None:
    stock_get, stock_set = param.get_full_hp_param, param.set_full_hp_param

    @contextmanager
    def lent(key: str | None, write: bool) -> Iterator[None]:
        mapping = param._hp_mapping  # None if other ranks own all of the parameter
        if not names_moment(key, param) or mapping is None:
            yield
            return
        place = mapping.hp_fragment_address
        with decoded(optimizer, master, place.start, place.numel, write) as moments:
            linked, mapping.optim_fragment = mapping.optim_fragment, moments
            try:
                yield
            finally:
                mapping.optim_fragment = linked

    def get(optim_state_key: str | None = None) -> Tensor:
        with lent(optim_state_key, write=False):
            return stock_get(optim_state_key)

    def put(value: Tensor, optim_state_key: str | None = None) -> None:
        with lent(optim_state_key, write=True):
            stock_set(value, optim_state_key)

    param.get_full_hp_param, param.set_full_hp_param = get, put
