from collections.abc import Iterator
from functools import partial

import torch

from ds_xpu.ops.cases import Case, Problem, Spread
from ds_xpu.ops.cases.fp_quantize import FORMATS, GROUP_SIZE, values
from ds_xpu.ops.checks import FLOAT_NAMES
from ds_xpu.ops.dispatch import torch_ops_only
from ds_xpu.ops.fp_dequantize import fp_dequantize
from ds_xpu.ops.fp_quantize import fp_quantize


def cases() -> Iterator[Case]:
    for bits, format in FORMATS.items():
        for dtype, name in FLOAT_NAMES.items():
            kernel, make = f"fp_dequantize_fp{bits}_{name}", partial(_dequantize, dtype, format)
            yield Case(f"fp_dequantize {format} {name}", [kernel], make)


def _dequantize(dtype: torch.dtype, format: str, spread: Spread) -> Problem:
    with torch_ops_only():
        pattern = fp_quantize(values(format), format=format, group_size=GROUP_SIZE)
    rows = spread(pattern.view(-1)).view(-1, pattern.shape[1])
    return Problem(
        lambda: [fp_dequantize(rows, format=format, group_size=GROUP_SIZE, dtype=dtype)], [rows]
    )
