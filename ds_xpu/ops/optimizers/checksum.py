"""A checksum of many tensors in one read. It shows a write that torch's version counter missed."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ds_xpu.ops.core.cases import (
    LEAST_REPEATS,
    PATTERN_LENGTH,
    Case,
    Problem,
    Spread,
    cases_for,
    in_two,
    varied,
)
from ds_xpu.ops.core.checks import check_has_memory
from ds_xpu.ops.core.dispatch import run
from ds_xpu.ops.core.library import off_dispatcher
from ds_xpu.ops.core.table import chunk_size, plan_table
from ds_xpu.runtime import kernels
from ds_xpu.runtime.declarations import declared

_CPP = declared("checksum.cpp")
_PACKS_PER_ITEM = 16  # long chunks spread the cost of each work-group's reduction
_WORDS_AT_ONCE = 1 << 22


@off_dispatcher
def checksum(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """One whole number below 2^32, from the tensors' bits as if they lay end to end."""
    for index, tensor in enumerate(tensors):
        check_has_memory(f"tensors[{index}]", tensor)
    flat = (each.detach().contiguous().view(-1) for each in tensors if each.numel())
    words = [each.view(torch.int16) for each in flat]
    if not words:
        return torch.zeros((), dtype=torch.int64, device=device)
    return run(_launch, _fallback, words).sum() & 0xFFFFFFFF


def _launch(words: list[Tensor]) -> Tensor:
    device, sizes = words[0].device, list(map(Tensor.numel, words))
    kernel = kernels.load(device, "checksum", "checksum_words")
    firsts = list(accumulate(sizes[:-1], initial=0))
    rows = _CPP.Row(words=list(map(Tensor.data_ptr, words)), first=firsts)
    chunks = plan_table(device, chunk_size(device, torch.int16, _PACKS_PER_ITEM), sizes, rows)
    sums = words[0].new_empty(chunks.work_groups, dtype=torch.int32)
    chunks.launch(kernel, _CPP.Arguments(table=chunks.table, lone=chunks.lone, chunk_sums=sums))
    return sums


def _fallback(words: list[Tensor]) -> Tensor:
    sums, first = [], 0
    for part in (part for each in words for part in each.split(_WORDS_AT_ONCE)):
        positions = torch.arange(first, first + len(part), dtype=torch.int64, device=part.device)
        sums.append(((part.long() & 0xFFFF) * (2 * positions + 1) & 0xFFFFFFFF).sum())
        first += len(part)
    return torch.stack(sums)


@cases_for("checksum")
def _cases() -> Iterator[Case]:
    yield Case("checksum", ["checksum_words"], _problem)


def _problem(spread: Spread) -> Problem:
    # The answer follows the length, which must therefore be the same at any size.
    x = spread(varied(3, torch.bfloat16))[: LEAST_REPEATS * PATTERN_LENGTH]
    (pieces,) = in_two(x)
    return Problem(lambda: [checksum(pieces, x.device)], [x])
