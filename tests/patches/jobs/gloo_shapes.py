"""Gathers and scatters in shapes that plain gloo refuses, with torch alone."""

import math
import os
from contextlib import nullcontext

import torch
import torch.distributed as dist

from tests.rigs.worker import run_scenarios

ON_HOST = "DS_XPU_HOST_DEVICES" in os.environ
RANK = int(os.environ["RANK"])
DEVICE = "cpu" if ON_HOST else f"xpu:{RANK}"


def there_and_back(part_shape, whole_shape, together=nullcontext):
    part = torch.arange(math.prod(part_shape), dtype=torch.float32, device=DEVICE)
    part = (part + RANK * len(part)).reshape(part_shape)
    whole = torch.zeros(whole_shape, device=DEVICE)
    with together():
        dist.all_gather_into_tensor(whole, part)
    with together():
        dist.reduce_scatter_tensor(part, whole)
    return whole.flatten().tolist(), part.flatten().tolist()


def too_small():
    try:
        dist.all_gather_into_tensor(torch.zeros(4, device=DEVICE), torch.zeros(3, device=DEVICE))
    except (RuntimeError, ValueError):
        return "refused"
    return "taken"


if not ON_HOST:
    torch.xpu.set_device(RANK)
dist.init_process_group("gloo" if ON_HOST else "xccl")
run_scenarios(
    {
        "scalar": lambda: there_and_back([], [2]),
        "stack": lambda: there_and_back([3, 2], [2, 3, 2]),
        "column": lambda: there_and_back([3, 1], [6]),
        "coalesced": lambda: there_and_back([3, 2], [12], dist._coalescing_manager),
        "too small": too_small,
    }
)
dist.destroy_process_group()
