"""Runs collectives on values whose result is known. Every rank of the group must call these."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

KINDS = ("all-reduce", "all-gather", "reduce-scatter")
ALL_TO_ALL = "all-to-all"
# torch 2.13 renamed these two, and warns of the old names.
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def wrong_collectives(
    device: torch.device,
    dtypes: Iterable[torch.dtype],
    sizes: Iterable[int],
    kinds: Iterable[str] = KINDS,
    group: Any = None,
) -> Iterator[str]:
    """Describes each that is wrong on this rank. A size counts the elements of one rank's part."""
    for kind in kinds:
        for dtype in dtypes:
            for size in sizes:
                found, expected = _run(kind, dtype, size, device, group)
                if not torch.equal(found, expected.to(dtype).view_as(found)):
                    yield f"{kind} of {size:,} {str(dtype).removeprefix('torch.')} values"


def _run(
    kind: str, dtype: torch.dtype, size: int, device: torch.device, group: Any
) -> tuple[Tensor, Tensor]:
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    # Whole numbers that differ by place and by rank, and whose sums stay exact in bf16.
    rows = torch.arange(ranks * size, device=device).remainder(7).add(1).view(ranks, size)
    weights = [each % 3 + 1 if each < 12 else 0 for each in range(ranks)]
    column = torch.tensor(weights, device=device)[:, None]
    ours = (rows * weights[rank]).to(dtype)
    if kind == "all-reduce":
        dist.all_reduce(ours, group=group)
        return ours, rows * sum(weights)
    found = torch.full_like(ours[0] if kind == "reduce-scatter" else ours, 99)
    if kind == "all-gather":
        all_gather(found.view(-1), ours[rank], group=group)
        return found, rows * column
    if kind == "reduce-scatter":
        reduce_scatter(found, ours.view(-1), group=group)
        return found, rows[rank] * sum(weights)
    dist.all_to_all_single(found, ours, group=group)
    return found, rows[rank] * column
