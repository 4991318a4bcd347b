"""The norm of many tensors and whether they are finite, in one read and without fp64."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from ds_xpu.csrc.kernels.square_sums import MAGNIFICATION, Arguments, Row
from ds_xpu.ops.checks import FLOAT_NAMES, check_has_memory, check_tensor, pairs_with
from ds_xpu.ops.dispatch import run
from ds_xpu.ops.fallback import optimizers as fallback
from ds_xpu.ops.library import off_dispatcher
from ds_xpu.ops.table import chunk_size, plan_table
from ds_xpu.runtime import kernels

SCALES = (MAGNIFICATION, 1.0, 1 / MAGNIFICATION)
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
        total += run(_launch, lambda tensors: fallback.square_sums(tensors, SCALES), alike)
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
        Row(values=list(map(Tensor.data_ptr, tensors))),
    )
    total = first.new_empty(len(SCALES), dtype=torch.float32)
    arguments = Arguments(
        table=chunks.table,
        lone=chunks.lone,
        chunk_sums=total.new_empty(chunks.work_groups, len(SCALES)),
        total=total,
        chunks=chunks.work_groups,
    )
    chunks.launch(sum_chunks, arguments)
    sum_total.launch(arguments, 1, chunks.items)
    return total
