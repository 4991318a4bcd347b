"""What a benchmark is: our op, its peers and a copy, on the same data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import torch

OURS, COPY = "ds_xpu", "copy"
DEEPSPEED_CUDA = "DeepSpeed CUDA"

Call = Callable[[], object]
# On a GPU, how much of the host's time counts: none, what outlasts the kernels before, or all.
Timing = Literal["device", "back to back", "from idle"]
# Measurements that are not a Case, by the name that --only matches. Each gives labelled numbers.
Figures = dict[str, Callable[[], dict[str, float]]]


@dataclass
class Case:
    name: str
    bytes_moved: int  # the least that the op must read and write
    contenders: dict[str, Call]
    check: Callable[[], None]  # raises unless the results are right
    timing: Timing = "device"


@dataclass
class Result:
    name: str
    bytes_moved: int
    temporary_bytes: int
    seconds: dict[str, float] = field(default_factory=dict)

    @property
    def share_of_copy(self) -> float:
        return self.seconds[COPY] / self.seconds[OURS]

    @property
    def speedups(self) -> dict[str, float]:
        peers = [name for name in self.seconds if name not in (OURS, COPY)]
        return {name: self.seconds[name] / self.seconds[OURS] for name in peers}


def plain_copy(bytes_moved: int, device: torch.device) -> Call:
    """A copy that reads and writes as many bytes as the op, so it meets the same caches."""
    source = torch.rand(bytes_moved // 8, device=device)
    target = torch.zeros_like(source)
    return lambda: target.copy_(source)
