"""One rank of the self-test's all-reduce, started as DeepSpeed's launcher starts a worker."""

from collections.abc import Iterator
from functools import partial

import deepspeed
import torch
import torch.distributed as dist

from ds_xpu.commands.child import Facts, describe
from ds_xpu.launch.known_values import KINDS, wrong_collectives
from ds_xpu.report.selftest.timing import seconds

# Some oneCCL releases divide twice at these sizes, and are right at the sizes in between.
_SMALL_SIZES = (1, 2, 4, 8, 16, 24, 28, 30, 31, 32, 33, 48)
_TIMED_SIZES = (1, 1 << 16, 1 << 22)
_TIMED_CALLS = 2  # fixed, as every rank must make the same calls


def run() -> Iterator[Facts]:
    yield {"step": "joining the process group"}
    deepspeed.init_distributed()
    device = torch.device(deepspeed.accelerator.get_accelerator().current_device_name())

    yield {"backend": dist.get_backend(), "step": "an all-reduce"}
    yield {"wrong_sums": _wrong_sizes(dist.ReduceOp.SUM, device, divisor=1)}
    yield {"step": "an all-gather and a reduce-scatter"}
    dtypes, sizes = (torch.float32, torch.bfloat16), (1, 33, 1 << 20)
    yield {"wrong_others": list(wrong_collectives(device, dtypes, sizes, KINDS[1:]))}
    rows = []
    for size in _TIMED_SIZES:
        tensor = torch.zeros(size, device=device)
        time = seconds(partial(dist.all_reduce, tensor), device, _TIMED_CALLS)
        speed = round(tensor.nbytes / time / 1e9, 2)
        rows.append(
            {"bytes": tensor.nbytes, "microseconds": round(time * 1e6), "speed_gbps": speed}
        )
    ranks = dist.get_world_size()
    link = 2 * (ranks - 1) / ranks * tensor.nbytes / time / 1e9  # each rank sends that much
    yield {"link": link, "rows": rows, "step": "an averaging all-reduce"}

    try:
        yield {"wrong_averages": _wrong_sizes(dist.ReduceOp.AVG, device, dist.get_world_size())}
    except (RuntimeError, ValueError) as error:
        yield {"average_error": describe(error)}
    # A rank that left now could break a collective that the others have yet to finish.
    dist.barrier()


def _wrong_sizes(op: dist.ReduceOp.RedOpType, device: torch.device, divisor: int) -> list[int]:
    # Whole numbers that stay exact in bf16, and that differ by rank and by position.
    weights = [rank % 2 + 1 for rank in range(dist.get_world_size())]
    wrong = set()
    for dtype in (torch.float32, torch.bfloat16):
        for size in (*_SMALL_SIZES, _TIMED_SIZES[-1]):
            pattern = torch.arange(size) % 2 + 1.0
            tensor = (pattern * weights[dist.get_rank()]).to(device, dtype)
            dist.all_reduce(tensor, op)
            expected = pattern * sum(weights) / divisor
            if not torch.allclose(tensor.cpu().float(), expected, rtol=0.02 if divisor > 1 else 0):
                wrong.add(size)
    return sorted(wrong)
