"""Long runs, threads, forks and an abrupt exit. The argument is the number of steps."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch

from ds_xpu import ops
from ds_xpu.runtime.errors import KernelError
from ds_xpu.runtime.kernels import launch_counts
from tests.rigs.ops import DEVICE
from tests.rigs.worker import run_scenarios

STEPS = int(sys.argv[1])
HYPER = {"lr": 2**-10, "betas": (0.9, 0.99)}


def ones(count, size=64):
    return [torch.ones(size, device=DEVICE) for _ in range(count)]


def in_forked_child():
    """0 if the kernel ran, and 3 if it was refused with the reason."""
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        p, g, m = ones(3)
        ops.lion_step([p], [g], [m], **HYPER)
        os._exit(0 if (p == 1 - 2**-10).all() and launch_counts() else 1)
    except KernelError as error:
        os._exit(3 if "'spawn' start method" in str(error) else 2)


def usage():
    process = psutil.Process()
    return [process.memory_info().rss, process.num_fds(), process.num_threads()]


def long_runs():
    p, g, m, v = ones(4)
    others = ones(4, size=5)
    coded = ops.quantize(g, groups=2)
    steps = {
        # A new gradient each step, so that launch plans come and go.
        "adam": lambda step: ops.adam_step(
            *zip((p, torch.cat([g] * (step % 50 + 1))[-64:], m, v), others, strict=True),
            **HYPER,
            eps=1e-8,
            step=step,
        ),
        "lion": lambda step: ops.lion_step([p], [g], [m], **HYPER),
        "lamb": lambda step: ops.lamb_step(p, g, m, v, **HYPER, eps=1e-8, step=step),
        "quantize": lambda step: ops.quantize(g, groups=2),
        "swizzle_quant": lambda step: ops.swizzle_quant(g, groups=2, nodes=2, devices_per_node=1),
        "dequantize": lambda step: ops.dequantize(*coded, groups=2),
        "quantized_reduction": lambda step: ops.quantized_reduction(
            *coded, in_groups=2, out_groups=1, pieces=2
        ),
    }
    growth = {}
    for name, take in steps.items():
        for step in range(1, 300):
            take(step)
        before, launches = usage(), launch_counts().total()
        for step in range(1, STEPS + 1):
            take(step)
        changes = [now - then for now, then in zip(usage(), before, strict=True)]
        growth[name] = [*changes, launch_counts().total() - launches]
    return growth


def two_threads():
    def descend(lr):
        p, g, m = ones(3)
        for _ in range(512):
            ops.lion_step([p], [g], [m], lr=lr, betas=(0.9, 0.99))
        return p.unique().tolist()

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(descend, [2**-10, 2**-8]))


run_scenarios(
    {
        "fork after import": in_forked_child,
        "two threads": two_threads,
        "fork after launch": in_forked_child,
        "long runs": long_runs,
    }
)
left_queued = [[tensor] for tensor in ones(3, size=2**22)]
for _ in range(20):
    ops.lion_step(*left_queued, **HYPER)
