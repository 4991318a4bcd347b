"""Rows of small floats back to case_values."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ds_xpu.ops.core.cases import Case, Problem, Spread, cases_for
from ds_xpu.ops.core.checks import (
    FLOAT_NAMES,
    check_count,
    check_has_memory,
    check_tensor,
    readable,
)
from ds_xpu.ops.core.dispatch import run, torch_ops_only
from ds_xpu.ops.core.library import define
from ds_xpu.ops.fp_quantizer.fp_quantize import (
    CASE_FORMATS,
    CASE_GROUP_SIZE,
    case_values,
    fp_quantize,
)
from ds_xpu.ops.fp_quantizer.minifloat import SCALE_BYTES, Format, check_out, format_named, recut
from ds_xpu.ops.quantizer.groups import MAX_GROUPS, Groups, Teams, divisor
from ds_xpu.runtime import kernels
from ds_xpu.runtime.declarations import declared

_CPP = declared("fp_dequantize.cpp")


_ITEMS = 128
# Keeps the count of packs, and a row's bytes, in 32 bits.
_MOST_PACKS, _LONGEST_ROW = 2**31 - 1, 2**31


def fp_dequantize(
    rows: Tensor,
    *,
    format: str = "e4m3",
    group_size: int = 512,
    indexes: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    out: Tensor | None = None,
) -> Tensor:
    """Undoes `fp_quantize`, for `rows` or `rows[indexes]`: each row becomes `group_size` values."""
    if dtype not in FLOAT_NAMES:
        raise TypeError(f"dtype must be {' or '.join(map(str, FLOAT_NAMES))}, not {dtype}")
    _, shape = _checked(rows, out, indexes, format, group_size)
    if out is None:
        out = rows.new_empty(shape, dtype=dtype)
    _FP_DEQUANTIZE(rows, out, indexes, format, group_size)
    return out


def fp_scales(rows: Tensor) -> Tensor:
    """A copy of each row's scale, in fp32, with a last dimension of one."""
    check_tensor("rows", rows, [torch.uint8])
    if not rows.dim() or rows.shape[-1] < SCALE_BYTES:
        raise ValueError(f"rows has shape {tuple(rows.shape)}, too short to end in a scale")
    scale_bytes = rows[..., -SCALE_BYTES:].clone(memory_format=torch.contiguous_format)
    return scale_bytes.view(torch.float32)


def _checked(
    rows: Tensor, out: Tensor | None, indexes: Tensor | None, format: str, group_size: int
) -> tuple[Format, tuple[int, ...]]:
    check_tensor("rows", rows, [torch.uint8])
    check_count("group_size", group_size)
    coding = format_named(format)
    if rows.dim() < 2 or rows.shape[-1] != coding.row_bytes(group_size):
        raise ValueError(
            f"rows has shape {tuple(rows.shape)}, but {format} in groups of {group_size} "
            f"has rows of {coding.row_bytes(group_size)} bytes"
        )
    slices, *within, row_bytes = rows.shape
    if indexes is not None:
        check_tensor("indexes", indexes, [torch.int32, torch.int64], rows.device)
        if indexes.dim() != 1:
            raise ValueError(f"indexes has {indexes.dim()} dimensions, but must have one")
        if rows.numel() // row_bytes > MAX_GROUPS:
            raise ValueError(f"rows has more than {MAX_GROUPS} rows")
        slices = indexes.shape[0]
    shape = (slices, *within, group_size)
    if out is not None:
        check_out(out, FLOAT_NAMES, rows.device, math.prod(shape))
    return coding, shape


def _fp_dequantize(
    rows: Tensor, out: Tensor, indexes: Tensor | None, format: str, group_size: int
) -> None:
    coding, _ = _checked(rows, out, indexes, format, group_size)
    groups = coding.groups(out.numel(), group_size)
    check_has_memory("out", out)
    if not groups.number:
        return
    if indexes is not None:
        # The one wait for the device: a kernel could not refuse.
        for index in torch.stack(indexes.aminmax()).tolist():
            if not 0 <= index < len(rows):
                raise IndexError(f"index {index} is out of range for {len(rows)} slices")
        indexes = readable("indexes", indexes.int())
    run(_launch, fp_dequantize_fallback, readable("rows", rows), out, indexes, coding, groups)


def _fake(rows: Tensor, out: Tensor, indexes: Tensor | None, format: str, group_size: int) -> None:
    _checked(rows, out, indexes, format, group_size)


_FP_DEQUANTIZE = define(
    "fp_dequantize(Tensor rows, Tensor(a!) case_values, Tensor? indexes, str format, "
    "SymInt group_size) -> ()",
    _fp_dequantize,
    _fake,
)


def _launch(
    rows: Tensor, out: Tensor, indexes: Tensor | None, coding: Format, groups: Groups
) -> None:
    name = f"fp_dequantize_fp{coding.bits}_{FLOAT_NAMES[out.dtype]}"
    kernel = kernels.load(rows.device, "fp_dequantize", name)
    geometry, teams = kernels.geometry(rows.device), Teams(rows.device, groups)
    packs_per_row, left_over = divmod(groups.size, _CPP.GPU_CODES_PER_PACK)
    packs = groups.number * packs_per_row
    aligned = not (left_over or out.data_ptr() % _CPP.PACK_BYTES or rows.data_ptr() % 4)
    in_reach = packs <= _MOST_PACKS and groups.size <= _LONGEST_ROW
    by_packs = aligned and in_reach and not geometry.cpu_layout
    row_divisor = divisor(packs_per_row if by_packs else 1)
    arguments = _CPP.Arguments(
        groups=teams.groups,
        rows=rows,
        output=out,
        indexes=indexes,
        rows_per_slice=math.prod(rows.shape[1:-1]),
        packs=packs if by_packs else 0,
        row_multiplier=row_divisor.multiplier,
        row_shift=row_divisor.shift,
        exponent_bits=coding.exponent_bits,
        unit=coding.unit,
    )
    if by_packs:
        items = min(_ITEMS, geometry.items)
        kernel.launch(arguments, -(-packs // (items * _CPP.PACKS_AT_ONCE)), items)
    else:
        teams.launch(kernel, arguments)


_TWO_BITS = 0x40000000


def fp_dequantize_fallback(
    rows: Tensor, out: Tensor, indexes: Tensor | None, coding: Format, groups: Groups
) -> None:
    rows = (rows if indexes is None else rows[indexes]).view(groups.number, -1)
    codes = recut(rows[:, :-SCALE_BYTES].int(), 8, coding.bits, groups.size)
    scales = rows[:, -SCALE_BYTES:].clone(memory_format=torch.contiguous_format)
    sign = 1 << (coding.bits - 1)
    z = ((codes & (sign - 1)) << (23 - coding.mantissa_bits) | _TWO_BITS).view(torch.float32)
    magnitudes = torch.minimum(z / 2, z - 2) * (scales.view(torch.float32) * coding.unit)
    out.view(groups.number, -1).copy_(torch.where(codes < sign, magnitudes, -magnitudes))


@cases_for("fp_dequantize")
def _cases() -> Iterator[Case]:
    for bits, format in CASE_FORMATS.items():
        for dtype, name in FLOAT_NAMES.items():
            kernel, make = f"fp_dequantize_fp{bits}_{name}", partial(_problem, dtype, format)
            yield Case(f"fp_dequantize {format} {name}", [kernel], make)


def _problem(dtype: torch.dtype, format: str, spread: Spread) -> Problem:
    with torch_ops_only():
        pattern = fp_quantize(case_values(format), format=format, group_size=CASE_GROUP_SIZE)
    rows = spread(pattern.view(-1)).view(-1, pattern.shape[1])
    return Problem(
        lambda: [fp_dequantize(rows, format=format, group_size=CASE_GROUP_SIZE, dtype=dtype)],
        [rows],
    )
