"""Small values that the host needs from the device. They all come over in the step's one wait."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from deepspeed import comm as dist
from deepspeed.comm.pg_utils import is_parallel
from torch import Tensor

Then = Callable[[list[float]], None]
# The process groups over which a sum is taken, one after the other. None stands for no group.
Scope = tuple[Any, ...]

WRONG_COLLECTIVE = (
    "{} returned wrong data, or the ranks were not making the same call. No weight has been "
    "updated from it. `ds_xpu_report --selftest` tests the links."
)


def moves_data() -> bool:
    """torch's "fake" backend is for dry runs, and its results are not meant to be right."""
    return torch.distributed.get_backend() != "fake"


def expecting(expected: list[Any], problem: str) -> Then:
    def compare(found: list[float]) -> None:
        if found != expected and moves_data():
            raise RuntimeError(problem)

    return compare


class Readback:
    def __init__(self) -> None:
        self._asked: dict[Scope, list[tuple[Tensor, Then]]] = defaultdict(list)
        self._reads = 0

    def ask(self, values: Tensor, then: Then, scope: Scope = ()) -> None:
        """`then` gets the values, summed over `scope`, before any weight changes. It may raise."""
        self._asked[tuple(filter(is_parallel, scope))].append((values.reshape(-1).float(), then))

    def read(self) -> None:
        """Takes one all-reduce for each scope."""
        by_scope, self._asked = self._asked, defaultdict(list)
        sums = [self._summed(scope, asked) for scope, asked in by_scope.items()]
        numbers = iter(torch.cat(sums).tolist() if sums else ())
        for asked in by_scope.values():
            for values, then in asked:
                then([next(numbers) for _ in range(len(values))])

    def _summed(self, scope: Scope, asked: list[tuple[Tensor, Then]]) -> Tensor:
        if scope:
            self._reads += 1
            tag, ranks = self._reads % 13 + 1, math.prod(map(dist.get_world_size, scope))
            check = expecting([tag * ranks], WRONG_COLLECTIVE.format("An all-reduce"))
            asked.insert(0, (asked[0][0].new_full((1,), tag), check))
        values = torch.cat([values for values, _ in asked])
        for group in scope:
            dist.all_reduce(values, group=group)
        return values
