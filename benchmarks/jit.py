"""How long an op's first call takes in a new process, with an empty cache and a filled one."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks.case import Figures
from ds_xpu import ops

_BETAS = (0.9, 0.99)
_FIRST_CALLS: dict[str, Callable[[Tensor, Tensor], object]] = {
    "adam": lambda x, _: ops.adam_step([x], [x], [x], [x], lr=0, betas=_BETAS, eps=1, step=1),
    "lion": lambda x, _: ops.lion_step([x], [x], [x], lr=0, betas=_BETAS),
    "lamb": lambda x, _: ops.lamb_step(x, x, x, x, lr=0, betas=_BETAS, eps=1, step=1),
    "quantize": lambda x, _: ops.quantize(x, groups=2),
    "dequantize": lambda x, codes: ops.dequantize(codes, x[:2], groups=2),
    "quantized_reduction": lambda x, codes: ops.quantized_reduction(
        codes, x[:2], in_groups=2, out_groups=1, pieces=2
    ),
}


def _time_first_call(op: str, device: str) -> float:
    x = torch.ones(64, device=device)
    codes = x.to(torch.int8)
    start = time.perf_counter()
    _FIRST_CALLS[op](x, codes)
    return time.perf_counter() - start


def _cold_and_warm(device: torch.device) -> dict[str, float]:
    seconds = {}
    for op in _FIRST_CALLS:
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, "-m", __name__, op, device.type]
            for state in ("cold", "warm"):
                printed = subprocess.check_output(command, env=os.environ | {"DS_XPU_CACHE": cache})
                seconds[f"seconds for the first {op}, {state} cache"] = float(printed)
    return seconds


def figures(device: torch.device) -> Figures:
    return {} if device.type == "cuda" else {"JIT": partial(_cold_and_warm, device)}


if __name__ == "__main__":
    print(_time_first_call(*sys.argv[1:]))
