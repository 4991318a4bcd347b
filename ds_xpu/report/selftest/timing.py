"""Time work that a device may run in the background."""

import statistics
import time
from collections.abc import Callable

import torch

_SAMPLES = 3
_SHORTEST_SAMPLE_SECONDS = 0.005
_MOST_CALLS = 100


def seconds(work: Callable[[], object], device: torch.device, calls: int | None = None) -> float:
    """The median time of one call. Short calls are batched to hide the cost of waiting."""

    def sample(number: int) -> float:
        _wait(device)
        start = time.perf_counter()
        for _ in range(number):
            work()
        _wait(device)
        return (time.perf_counter() - start) / number

    batch = calls or min(1 + int(_SHORTEST_SAMPLE_SECONDS / sample(1)), _MOST_CALLS)
    return statistics.median(sample(batch) for _ in range(_SAMPLES))


def _wait(device: torch.device) -> None:
    torch.get_device_module(device).synchronize(device)
