from collections.abc import Iterator
from functools import partial

import torch

from ds_xpu.ops.cases import Case, Problem, Spread
from ds_xpu.ops.cases.quantize import GROUP_SIZES, codes_and_scales
from ds_xpu.ops.checks import FLOAT_NAMES
from ds_xpu.ops.dequantize import dequantize, dequantize_unsigned


def cases() -> Iterator[Case]:
    for bits in (8, 4):
        for dtype, name in FLOAT_NAMES.items():
            kernel = f"dequantize_int{bits}_{name}"
            yield Case(f"dequantize int{bits} {name}", [kernel], partial(_signed, dtype, bits))
        kernel = f"dequantize_uint{bits}_fp16"
        yield Case(f"dequantize uint{bits} fp16", [kernel], partial(_unsigned, bits))


def _signed(dtype: torch.dtype, bits: int, spread: Spread) -> Problem:
    codes, scales = map(spread, codes_and_scales(bits, GROUP_SIZES["held"]))
    return Problem(
        lambda: [dequantize(codes, scales, groups=len(scales), bits=bits, dtype=dtype)],
        [codes, scales],
    )


def _unsigned(bits: int, spread: Spread) -> Problem:
    code_pattern, scale_pattern = codes_and_scales(bits, GROUP_SIZES["held"])
    tensors = list(map(spread, (code_pattern, scale_pattern.half(), -scale_pattern.half())))
    return Problem(lambda: [dequantize_unsigned(*tensors, bits=bits)], tensors)
