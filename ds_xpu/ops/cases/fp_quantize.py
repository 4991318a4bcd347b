import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ds_xpu.ops.cases import PATTERN_LENGTH, Case, Problem, Spread, varied
from ds_xpu.ops.checks import FLOAT_NAMES
from ds_xpu.ops.fp_quantize import fp_quantize
from ds_xpu.ops.minifloat import format_named

FORMATS = {4: "e2m1", 6: "e3m2", 8: "e4m3", 12: "e4m7"}
GROUP_SIZE = 512


def cases() -> Iterator[Case]:
    for bits, format in FORMATS.items():
        for dtype, name in FLOAT_NAMES.items():
            sizes = {"held": GROUP_SIZE, "streamed": PATTERN_LENGTH // 2}
            if dtype == torch.float32:
                sizes = {"streamed": GROUP_SIZE}
            for strategy, size in sizes.items():
                kernel = f"fp_quantize_{name}_fp{bits}_{strategy}"
                make = partial(_quantize, dtype, format, size)
                yield Case(f"fp_quantize {name} {format} /{size}", [kernel], make)


def values(format: str) -> Tensor:
    """Each group holds the format's largest, so scaling is exact and even a tie has one answer."""
    largest = format_named(format).largest
    x = varied(3, torch.float32) * 2 ** (math.floor(math.log2(largest)) - 1)
    x[::GROUP_SIZE] = largest
    x[PATTERN_LENGTH // 2 :] /= 4
    return x


def _quantize(dtype: torch.dtype, format: str, group_size: int, spread: Spread) -> Problem:
    x = spread(values(format).to(dtype))
    return Problem(lambda: [fp_quantize(x, format=format, group_size=group_size)], [x])
