from collections.abc import Iterator
from functools import partial

import torch

from ds_xpu.ops.cases import PATTERN_LENGTH, Case, Problem, Spread, in_two, varied
from ds_xpu.ops.checks import FLOAT_NAMES
from ds_xpu.ops.square_sums import square_sums


def cases() -> Iterator[Case]:
    for dtype, name in FLOAT_NAMES.items():
        kernels = [f"square_sums_{name}", "square_sums_total"]
        yield Case(f"square_sums {name}", kernels, partial(_sums, dtype))


def _sums(dtype: torch.dtype, spread: Spread) -> Problem:
    x = spread(varied(3, dtype))
    (pieces,) = in_two(x)
    return Problem(lambda: [square_sums(pieces, x.device) / (len(x) // PATTERN_LENGTH)], [x])
