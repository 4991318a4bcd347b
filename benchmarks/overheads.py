"""What a step costs besides moving memory: host time, and how time grows with the work."""

import statistics
import time
from collections.abc import Sequence
from functools import partial

import torch

from benchmarks.case import Call, Figures
from benchmarks.optimizers import our_adam, parameters
from ds_xpu.ops import adam_step
from ds_xpu.optim import AdamW

_TENSORS = 1000


def _medians(calls: Sequence[Call], device: torch.device, turns: int, wait: bool) -> list[float]:
    """Seconds for each call, taken in turns. Without `wait`, they are the host's alone."""
    synchronize = torch.get_device_module(device).synchronize

    def seconds(call: Call) -> float:
        synchronize()
        start = time.perf_counter()
        call()
        if wait:
            synchronize()
        return time.perf_counter() - start

    rounds = [[seconds(call) for call in calls] for _ in range(turns + 1)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def _host_time(device: torch.device) -> dict[str, float]:
    params = parameters([16] * _TENSORS, torch.float32, device)
    others = [[torch.zeros_like(param) for param in params] for _ in range(3)]
    hyper = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "step": 1}
    steps: dict[str, Call] = {
        "adam_step": partial(adam_step, params, *others, **hyper),  # type: ignore[arg-type]
        "DeepSpeed's FusedAdam.step": our_adam(params).step,
        "ds_xpu.optim.AdamW.step": AdamW(params).step,
        "torch's fused AdamW.step": torch.optim.AdamW(params, fused=True).step,
    }
    times = _medians(list(steps.values()), device, turns=50, wait=False)
    return {
        f"host microseconds per tensor, {name}": seconds / _TENSORS * 1e6
        for name, seconds in zip(steps, times, strict=True)
    }


def _growth(device: torch.device) -> dict[str, float]:
    pairs = {
        "10^8 elements over 10^7": ([10**8], [10**7]),
        "1,000 tensors over 100, of 10^5 elements each": ([10**5] * 1000, [10**5] * 100),
        "1,000 tensors over 100, of 16 elements each": ([16] * 1000, [16] * 100),
    }
    ratios = {}
    for name, pair in pairs.items():
        steps = [our_adam(parameters(sizes, torch.float32, device)).step for sizes in pair]
        large, small = _medians(steps, device, turns=15, wait=True)
        ratios[f"Adam's time for {name}"] = large / small
    return ratios


def figures(device: torch.device) -> Figures:
    return {"host time": partial(_host_time, device), "growth": partial(_growth, device)}
