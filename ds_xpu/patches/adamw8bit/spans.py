"""Decodes part of a partition's moments. The whole would take more memory than training does."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from ds_xpu.csrc.kernels.block_moments import BLOCK_SIZE
from ds_xpu.ops import block_moments
from ds_xpu.optim.moments import TORCH_NAMES, InBlocks


@contextmanager
def decoded(
    optimizer: Any, master: Tensor, start: int, count: int, write: bool = False
) -> Iterator[dict[str, Tensor]]:
    """Yields the values by torch's names. With `write`, they are encoded again afterwards."""
    state = optimizer.state.get(master)
    if not state:
        raise ValueError("AdamW8bit has no moments before its first step.")
    first, skipped = divmod(start, BLOCK_SIZE)
    blocks = slice(first, -(-(start + count) // BLOCK_SIZE))
    codes, scales = (state[name][blocks] for name in InBlocks.names)
    moments = block_moments.decode(codes, scales, codes.numel())
    spans = (moment[skipped : skipped + count] for moment in moments)
    yield dict(zip(TORCH_NAMES, spans, strict=True))
    if write:
        block_moments.encode(*moments, codes, scales)
