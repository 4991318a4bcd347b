"""How a step's time grows with the work."""

import statistics
import time
from collections.abc import Sequence
from functools import partial

import torch

from benchmarks.case import Call, Figures
from benchmarks.optimizers import our_adam, parameters


def _medians(calls: Sequence[Call], device: torch.device, turns: int) -> list[float]:
    """Seconds for each call, taken in turns."""
    synchronize = torch.get_device_module(device).synchronize

    def seconds(call: Call) -> float:
        synchronize()
        start = time.perf_counter()
        call()
        synchronize()
        return time.perf_counter() - start

    rounds = [[seconds(call) for call in calls] for _ in range(turns + 1)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def _growth(device: torch.device) -> dict[str, float]:
    pairs = {
        "10^8 elements over 10^7": ([10**8], [10**7]),
        "1,000 tensors over 100, of 10^5 elements each": ([10**5] * 1000, [10**5] * 100),
        "1,000 tensors over 100, of 16 elements each": ([16] * 1000, [16] * 100),
    }
    ratios = {}
    for name, pair in pairs.items():
        steps = [our_adam(parameters(sizes, torch.float32, device)).step for sizes in pair]
        large, small = _medians(steps, device, turns=15)
        ratios[f"Adam's time for {name}"] = large / small
    return ratios


def figures(device: torch.device) -> Figures:
    return {"growth": partial(_growth, device)}
