"""Codes back to values."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ds_xpu.ops.core.cases import Case, Problem, Spread, cases_for
from ds_xpu.ops.core.checks import FLOAT_NAMES, check_plain, check_tensor, readable
from ds_xpu.ops.core.dispatch import run
from ds_xpu.ops.core.library import define
from ds_xpu.ops.quantizer.groups import (
    Groups,
    Teams,
    check_params,
    codes_per_byte,
    scaled_last_dimension,
    split,
)
from ds_xpu.ops.quantizer.quantize import GROUP_SIZES, codes_and_scales
from ds_xpu.runtime import kernels
from ds_xpu.runtime.declarations import declared

_CPP = declared("dequantize.cpp")


_ELEMENTS_PER_ITEM = 2 * _CPP.GPU_CODES_PER_PACK


def dequantize(
    codes: Tensor,
    params: Tensor,
    *,
    groups: int,
    bits: int = 8,
    symmetric: bool = True,
    dtype: torch.dtype = torch.float16,
) -> Tensor:
    """Undoes `quantize`: values in the codes' shape, the last dimension doubled for 4 bits."""
    _checked(codes, params, groups, bits, symmetric, dtype)
    return _DEQUANTIZE(codes, params, groups, bits, bool(symmetric), dtype)


def dequantize_into(output: Tensor, codes: Tensor, params: Tensor) -> Tensor:
    """For symmetric codes of 8 bits, in ZeRO-3's passes: no allocation, and no dispatcher."""
    check_plain("output", output, FLOAT_NAMES, codes.device)
    layout, _ = _checked(codes, params, len(params), 8, True, output.dtype)
    if output.numel() != codes.numel() or output.data_ptr() % _CPP.PACK_BYTES:
        raise ValueError("output must have a place for each code, and start on a pack's boundary")

    def fallback(*arguments: Any) -> Tensor:
        return output.copy_(dequantize_fallback(*arguments).view_as(output))

    inputs = readable("codes", codes), readable("params", params), None
    return run(partial(_launch, output=output), fallback, *inputs, layout, output.dtype)


def dequantize_unsigned(
    codes: Tensor, scales: Tensor, minimums: Tensor, *, bits: int = 8
) -> Tensor:
    """DeepSpeed's inference format, code / scale + minimum, as fp16 with a row for each group."""
    _checked_unsigned(codes, scales, minimums, bits)
    return _DEQUANTIZE_UNSIGNED(codes, scales, minimums, bits)


def _checked(
    codes: Tensor, params: Tensor, groups: int, bits: int, symmetric: bool, dtype: torch.dtype
) -> tuple[Groups, tuple[int, ...]]:
    check_tensor("codes", codes, [torch.int8])
    if dtype not in FLOAT_NAMES:
        raise TypeError(f"dtype must be {' or '.join(map(str, FLOAT_NAMES))}, not {dtype}")
    shape = scaled_last_dimension("codes", codes, codes_per_byte(bits), 1)
    layout = split(codes.numel() * codes_per_byte(bits), groups, bits, symmetric)
    check_params(params, layout, codes.device)
    return layout, shape


def _checked_unsigned(codes: Tensor, scales: Tensor, minimums: Tensor, bits: int) -> Groups:
    check_tensor("codes", codes, [torch.uint8, torch.int8])
    check_tensor("scales", scales, [torch.float16], codes.device)
    check_tensor("minimums", minimums, [torch.float16], codes.device)
    if minimums.numel() != scales.numel():
        raise ValueError(f"there are {minimums.numel()} minimums for {scales.numel()} scales")
    return split(codes.numel() * codes_per_byte(bits), scales.numel(), bits, False, "len(scales)")


def _dequantize(
    codes: Tensor, params: Tensor, groups: int, bits: int, symmetric: bool, dtype: torch.dtype
) -> Tensor:
    layout, shape = _checked(codes, params, groups, bits, symmetric, dtype)
    inputs = (readable("codes", codes), readable("params", params), None)
    return run(_launch, dequantize_fallback, *inputs, layout, dtype).view(shape)


def _fake_dequantize(
    codes: Tensor, params: Tensor, groups: int, bits: int, symmetric: bool, dtype: torch.dtype
) -> Tensor:
    _, shape = _checked(codes, params, groups, bits, symmetric, dtype)
    return codes.new_empty(shape, dtype=dtype)


def _dequantize_unsigned(codes: Tensor, scales: Tensor, minimums: Tensor, bits: int) -> Tensor:
    layout = _checked_unsigned(codes, scales, minimums, bits)
    inputs = (readable("codes", codes), readable("scales", scales), readable("minimums", minimums))
    return run(_launch, dequantize_fallback, *inputs, layout, torch.float16)


def _fake_dequantize_unsigned(codes: Tensor, scales: Tensor, minimums: Tensor, bits: int) -> Tensor:
    layout = _checked_unsigned(codes, scales, minimums, bits)
    return scales.new_empty((layout.number, layout.size))


_DEQUANTIZE = define(
    "dequantize(Tensor codes, Tensor params, SymInt groups, int bits, bool symmetric, "
    "ScalarType dtype) -> Tensor",
    _dequantize,
    _fake_dequantize,
)
_DEQUANTIZE_UNSIGNED = define(
    "dequantize_unsigned(Tensor codes, Tensor scales, Tensor minimums, int bits) -> Tensor",
    _dequantize_unsigned,
    _fake_dequantize_unsigned,
)


def _launch(
    codes: Tensor,
    params: Tensor,
    minimums: Tensor | None,
    groups: Groups,
    dtype: torch.dtype,
    output: Tensor | None = None,
) -> Tensor:
    code_type = f"{'int' if minimums is None else 'uint'}{groups.bits}"
    name = f"dequantize_{code_type}_{FLOAT_NAMES[dtype]}"
    kernel = kernels.load(codes.device, "dequantize", name)
    if output is None:
        output = codes.new_empty((groups.number, groups.size), dtype=dtype)
    teams = Teams(codes.device, groups, _ELEMENTS_PER_ITEM)
    arguments = _CPP.Arguments(
        groups=teams.groups, codes=codes, output=output, params=params, minimums=minimums
    )
    teams.launch(kernel, arguments)
    return output


def dequantize_fallback(
    codes: Tensor, params: Tensor, minimums: Tensor | None, groups: Groups, dtype: torch.dtype
) -> Tensor:
    codes = codes.view(torch.int8 if minimums is None else torch.uint8)
    if groups.bits == 4:
        codes = torch.stack([codes >> 4, (codes << 4) >> 4], dim=-1)
    values = codes.view(groups.number, -1).float()
    params = params.view(groups.number, -1)
    if minimums is not None:
        return (values / params + minimums.view(-1, 1)).to(dtype)
    values *= params[:, :1]
    return (values if groups.symmetric else values + params[:, 1:]).to(dtype)


@cases_for("dequantize")
def _cases() -> Iterator[Case]:
    for bits in (8, 4):
        for dtype, name in FLOAT_NAMES.items():
            kernel = f"dequantize_int{bits}_{name}"
            yield Case(
                f"dequantize int{bits} {name}", [kernel], partial(_signed_problem, dtype, bits)
            )
        kernel = f"dequantize_uint{bits}_fp16"
        yield Case(f"dequantize uint{bits} fp16", [kernel], partial(_unsigned_problem, bits))


def _signed_problem(dtype: torch.dtype, bits: int, spread: Spread) -> Problem:
    codes, scales = map(spread, codes_and_scales(bits, GROUP_SIZES["held"]))
    return Problem(
        lambda: [dequantize(codes, scales, groups=len(scales), bits=bits, dtype=dtype)],
        [codes, scales],
    )


def _unsigned_problem(bits: int, spread: Spread) -> Problem:
    code_pattern, scale_pattern = codes_and_scales(bits, GROUP_SIZES["held"])
    tensors = list(map(spread, (code_pattern, scale_pattern.half(), -scale_pattern.half())))
    return Problem(lambda: [dequantize_unsigned(*tensors, bits=bits)], tensors)
