"""The norm of many tensors and whether they are finite, in one read and without fp64."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from ds_xpu.ops.core.cases import PATTERN_LENGTH, Case, Problem, Spread, cases_for, in_two, varied
from ds_xpu.ops.core.checks import FLOAT_NAMES, check_has_memory, check_tensor, pairs_with
from ds_xpu.ops.core.dispatch import run
from ds_xpu.ops.core.library import off_dispatcher
from ds_xpu.ops.core.table import chunk_size, plan_table
from ds_xpu.ops.optimizers.elementwise import (
    chunks,
)
from ds_xpu.runtime import kernels
from ds_xpu.runtime.declarations import declared

_CPP = declared("square_sums.cpp")


SCALES = (_CPP.MAGNIFICATION, 1.0, 1 / _CPP.MAGNIFICATION)
# Long chunks spread the cost of each work-group's reduction.
_PACKS_PER_ITEM = 16


@off_dispatcher
def square_sums(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """The sum of the squares at each of SCALES. Results add up, over calls and over ranks."""
    total = torch.zeros(len(SCALES), dtype=torch.float32, device=device)
    device, by_dtype = total.device, defaultdict(list)
    for index, tensor in enumerate(tensors):
        name = f"tensors[{index}]"
        check_tensor(name, tensor, FLOAT_NAMES, device)
        check_has_memory(name, tensor)
        if tensor.numel():
            # The order of the elements does not matter, but gaps between them do.
            gapless = tensor if pairs_with(tensor, tensor) else tensor.contiguous()
            by_dtype[tensor.dtype].append(gapless)
    for alike in by_dtype.values():
        total += run(_launch, _fallback, alike)
    return total


def norm_of(sums: Sequence[float]) -> float:
    """The 2-norm, which is infinite or NaN only if an element was."""
    norms = [math.sqrt(total) / scale for total, scale in zip(sums, SCALES, strict=True)]
    return next(filter(math.isfinite, norms), norms[-1])


def _launch(tensors: list[Tensor]) -> Tensor:
    first = tensors[0]
    sum_chunks = kernels.load(
        first.device, "square_sums", f"square_sums_{FLOAT_NAMES[first.dtype]}"
    )
    sum_total = kernels.load(first.device, "square_sums", "square_sums_total")
    chunks = plan_table(
        first.device,
        chunk_size(first.device, first.dtype, _PACKS_PER_ITEM),
        list(map(Tensor.numel, tensors)),
        _CPP.Row(values=list(map(Tensor.data_ptr, tensors))),
    )
    total = first.new_empty(len(SCALES), dtype=torch.float32)
    arguments = _CPP.Arguments(
        table=chunks.table,
        lone=chunks.lone,
        chunk_sums=total.new_empty(chunks.work_groups, len(SCALES)),
        total=total,
        chunks=chunks.work_groups,
    )
    chunks.launch(sum_chunks, arguments)
    sum_total.launch(arguments, 1, chunks.items)
    return total


def _fallback(tensors: Sequence[Tensor]) -> Tensor:
    sums = [
        torch.stack([(chunk.float() * scale).square_().sum() for scale in SCALES])
        for tensor in tensors
        for _, (chunk,) in chunks([tensor])
    ]
    return torch.stack(sums).sum(dim=0)


@cases_for("square_sums")
def _cases() -> Iterator[Case]:
    for dtype, name in FLOAT_NAMES.items():
        kernels = [f"square_sums_{name}", "square_sums_total"]
        yield Case(f"square_sums {name}", kernels, partial(_problem, dtype))


def _problem(dtype: torch.dtype, spread: Spread) -> Problem:
    x = spread(varied(3, dtype))
    (pieces,) = in_two(x)
    return Problem(lambda: [square_sums(pieces, x.device) / (len(x) // PATTERN_LENGTH)], [x])
