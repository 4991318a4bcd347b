"""Codes back to values."""

import torch
from torch import Tensor

from ds_xpu.csrc.kernels.dequantize import Arguments
from ds_xpu.csrc.kernels.groups import GPU_CODES_PER_PACK
from ds_xpu.ops.checks import FLOAT_NAMES, check_tensor, readable
from ds_xpu.ops.dispatch import run
from ds_xpu.ops.fallback import quantizer as fallback
from ds_xpu.ops.groups import (
    Groups,
    Teams,
    check_params,
    codes_per_byte,
    scaled_last_dimension,
    split,
)
from ds_xpu.ops.library import define
from ds_xpu.runtime import kernels

_ELEMENTS_PER_ITEM = 2 * GPU_CODES_PER_PACK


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
    return run(_launch, fallback.dequantize, *inputs, layout, dtype).view(shape)


def _fake_dequantize(
    codes: Tensor, params: Tensor, groups: int, bits: int, symmetric: bool, dtype: torch.dtype
) -> Tensor:
    _, shape = _checked(codes, params, groups, bits, symmetric, dtype)
    return codes.new_empty(shape, dtype=dtype)


def _dequantize_unsigned(codes: Tensor, scales: Tensor, minimums: Tensor, bits: int) -> Tensor:
    layout = _checked_unsigned(codes, scales, minimums, bits)
    inputs = (readable("codes", codes), readable("scales", scales), readable("minimums", minimums))
    return run(_launch, fallback.dequantize, *inputs, layout, torch.float16)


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
    codes: Tensor, params: Tensor, minimums: Tensor | None, groups: Groups, dtype: torch.dtype
) -> Tensor:
    code_type = f"{'int' if minimums is None else 'uint'}{groups.bits}"
    name = f"dequantize_{code_type}_{FLOAT_NAMES[dtype]}"
    kernel = kernels.load(codes.device, "dequantize", name)
    output = codes.new_empty((groups.number, groups.size), dtype=dtype)
    teams = Teams(codes.device, groups, _ELEMENTS_PER_ITEM)
    arguments = Arguments(
        groups=teams.groups, codes=codes, output=output, params=params, minimums=minimums
    )
    teams.launch(kernel, arguments)
    return output
