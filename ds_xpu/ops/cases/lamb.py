from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ds_xpu.ops.cases import NATIVE_TOLERANCE, Case, Problem, Spread, varied
from ds_xpu.ops.checks import FLOAT_NAMES
from ds_xpu.ops.lamb import lamb_step


def cases() -> Iterator[Case]:
    for dtype, name in FLOAT_NAMES.items():
        kernels = [f"lamb_moments_{name}", "lamb_trust_ratio", f"lamb_apply_{name}"]
        yield Case(f"lamb {name}", kernels, partial(_step, dtype), NATIVE_TOLERANCE)


def _step(dtype: torch.dtype, spread: Spread) -> Problem:
    p, m = (spread(varied(stride, torch.float32)) for stride in (3, 7))
    g, v = spread(varied(5, dtype)), spread(varied(11, torch.float32).abs() + 1)

    def run() -> tuple[Tensor, ...]:
        lamb_step(p, g, m, v, lr=0.25, betas=(0.6, 0.7), eps=1e-8, step=3, weight_decay=0.5)
        return p, m, v

    # The second pass reads the weights and moments again.
    return Problem(run, (p, g, m, v, p, m, v))
