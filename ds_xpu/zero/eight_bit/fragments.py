"""Lets `safe_get_full_optimizer_state` and its kin read and write values, never codes.

Only one parameter's part is decoded, since the whole partition would take more memory than
training does.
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
