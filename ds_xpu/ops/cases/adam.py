from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ds_xpu.ops.adam import adam_step
from ds_xpu.ops.cases import NATIVE_TOLERANCE, Case, Problem, Spread, in_two, varied
from ds_xpu.ops.checks import FLOAT_NAMES


def cases() -> Iterator[Case]:
    for dtype, name in FLOAT_NAMES.items():
        yield Case(f"adam {name}", [f"adam_{name}"], partial(_step, dtype, None), NATIVE_TOLERANCE)
    stochastic = partial(_step, torch.bfloat16, [1, 2])
    yield Case("adam bf16 stochastic", ["adam_bf16_stochastic"], stochastic, NATIVE_TOLERANCE)


def _step(dtype: torch.dtype, seeds: list[int] | None, spread: Spread) -> Problem:
    p, g, m = (spread(varied(stride, dtype)) for stride in (3, 5, 7))
    v = spread(varied(11, dtype).abs() + 1)
    lists = in_two(p, g, m, v)

    def run() -> tuple[Tensor, ...]:
        adam_step(
            *lists,
            lr=0.25,
            betas=(0.6, 0.7),
            eps=1e-8,
            step=3,
            weight_decay=0.5,
            rounding_seeds=seeds,
        )
        return p, m, v

    return Problem(run, (p, g, m, v))
