"""The optimizers on a ZeRO partition, in torch ops."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ds_xpu.csrc.kernels.adam_update import AdamFactors
from ds_xpu.csrc.kernels.lion_update import LionFactors
from ds_xpu.ops.fallback import noise, optimizers
from ds_xpu.ops.partition import CheckedPartition


def adam(
    partition: CheckedPartition, exp_avg: Tensor, exp_avg_sq: Tensor, a: AdamFactors, seed: int
) -> None:
    for start, chunk in _chunks(partition, exp_avg, exp_avg_sq):
        draws = _draws(seed, a.step, start, chunk[0])
        optimizers.update_chunk(partial(optimizers.adam_update, a), chunk, draws)


def lion(
    partition: CheckedPartition, exp_avg: Tensor, a: LionFactors, seed: int, step: int
) -> None:
    for start, chunk in _chunks(partition, exp_avg):
        draws = _draws(seed, step, start, chunk[0])
        optimizers.update_chunk(partial(optimizers.lion_update, a), chunk, draws)


def adam8bit(
    partition: CheckedPartition, codes: Tensor, scales: Tensor, a: AdamFactors, seed: int
) -> None:
    for start, (master, grad) in _chunks(partition):
        optimizers.adam8bit_chunk(master, grad, codes, scales, start, a, seed)


def _draws(seed: int, step: int, start: int, master: Tensor) -> tuple[Tensor, ...] | None:
    return noise.draws(seed, step, start, master) if master.dtype == torch.bfloat16 else None


def _chunks(partition: CheckedPartition, *moments: Tensor) -> Iterator[tuple[int, list[Tensor]]]:
    """Master, scaled gradient and moments. The weights are written after each chunk's update."""
    for start, (master, *rest) in optimizers.chunks([partition.master, *moments]):
        yield start, [master, _gradient(partition, start, len(master)), *rest]
        if partition.weight is not None:
            weight = partition.weight.view(-1)[start : start + len(master)]
            weight.copy_(master[: len(weight)])


def _gradient(partition: CheckedPartition, start: int, size: int) -> Tensor:
    gradient = partition.master.new_zeros(size, dtype=torch.float32)
    first, end = (bisect_right(partition.starts, at) for at in (start, start + size - 1))
    pieces = slice(first - 1, end)
    for at, piece in zip(partition.starts[pieces], partition.grads[pieces], strict=False):
        if isinstance(piece, Tensor):
            part = piece.view(-1)[max(start - at, 0) : start + size - at]
            gradient[max(at - start, 0) :][: len(part)] = part
    return gradient.mul_(partition.grad_scale)
