from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ds_xpu.ops.cases import Case, Problem, Spread, in_two, varied
from ds_xpu.ops.checks import FLOAT_NAMES
from ds_xpu.ops.lion import lion_step

# The blends are exact, so that rounding cannot change the sign of one.
BETAS = (0.5, 0.75)


def cases() -> Iterator[Case]:
    for dtype, name in FLOAT_NAMES.items():
        yield Case(f"lion {name}", [f"lion_{name}"], partial(_step, dtype))


def _step(dtype: torch.dtype, spread: Spread) -> Problem:
    p, g, m = (spread(varied(stride, dtype)) for stride in (3, 5, 7))
    lists = in_two(p, g, m)

    def run() -> tuple[Tensor, ...]:
        lion_step(*lists, lr=0.25, betas=BETAS, weight_decay=0.5)
        return p, m

    return Problem(run, (p, g, m))
