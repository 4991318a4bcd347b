"""The op module behind `deepspeed.linear` and `deepspeed.ops.fp_quantizer`."""

import torch
from torch import Tensor

from ds_xpu.ops.core.checks import check_count, check_tensor
from ds_xpu.ops.fp_quantizer.fp_dequantize import fp_dequantize
from ds_xpu.ops.fp_quantizer.fp_quantize import fp_quantize
from ds_xpu.ops.fp_quantizer.minifloat import FORMATS, SCALE_BYTES, format_named

# Tells DeepSpeed that a group need not be a multiple of 8.
CUDA_IMPL = False


def quantize(
    out: Tensor, x: Tensor, group_size: int, stochastic: bool, bits: int, mantissa_bits: int
) -> Tensor:
    name = _format(bits - 1 - mantissa_bits, mantissa_bits)
    check_tensor("out", out, [torch.uint8])
    # DeepSpeed leaves no room for a last byte that is only partly used, but keeps what we return.
    short = group_size * bits % 8 and out.shape[-1:] == (group_size * bits // 8 + SCALE_BYTES,)
    # From torch's generator, so that each call differs and torch.manual_seed repeats them.
    seed = int(torch.randint(2**63 - 1, (), device="cpu")) if stochastic else None
    return fp_quantize(
        x, format=name, group_size=group_size, rounding_seed=seed, out=None if short else out
    )


def dequantize(
    out: Tensor, rows: Tensor, group_size: int, mantissa_bits: int, exponent_bits: int
) -> None:
    name = _format(exponent_bits, mantissa_bits)
    fp_dequantize(_slices(rows, name, group_size), format=name, group_size=group_size, out=out)


def selective_dequantize(
    out: Tensor,
    rows: Tensor,
    indexes: Tensor,
    group_size: int,
    mantissa_bits: int,
    exponent_bits: int,
) -> None:
    name = _format(exponent_bits, mantissa_bits)
    check_count("group_size", group_size)
    if not len(indexes) and not out.numel():
        return
    rows_per_slice, left_over = divmod(out.numel(), max(len(indexes), 1) * group_size)
    if left_over or not rows_per_slice:
        raise ValueError(
            f"out has {out.numel()} elements, which are not {len(indexes)} slices of whole "
            f"groups of {group_size}"
        )
    slices = _slices(rows, name, group_size, rows_per_slice)
    fp_dequantize(slices, format=name, group_size=group_size, indexes=indexes, out=out)


def get_scales(scale_bytes: Tensor, groups: int) -> Tensor:
    check_tensor("scale_bytes", scale_bytes, [torch.uint8])
    if scale_bytes.shape != (groups, SCALE_BYTES):
        raise ValueError(
            f"scale_bytes has shape {tuple(scale_bytes.shape)}, but must be ({groups}, 4)"
        )
    return scale_bytes.view(torch.float32)


def get_default_quant_dtype() -> torch.dtype:
    return torch.uint8


def get_quant_range(q_bits: int | None = None) -> float:
    """For 8 bits, that of e4m3."""
    for coding in FORMATS.values():
        if coding.bits == q_bits:
            return coding.largest
    raise ValueError(f"q_bits must be 4, 6, 8 or 12, not {q_bits!r}")


def _format(exponent_bits: int, mantissa_bits: int) -> str:
    return f"e{exponent_bits}m{mantissa_bits}"


def _slices(rows: Tensor, name: str, group_size: int, rows_per_slice: int = 1) -> Tensor:
    """CUDA's functions take the bytes in any shape."""
    check_tensor("rows", rows, [torch.uint8])
    check_count("group_size", group_size)
    row_bytes = format_named(name).row_bytes(group_size)
    slices, left_over = divmod(rows.numel(), rows_per_slice * row_bytes)
    if left_over:
        raise ValueError(
            f"{rows.numel()} bytes do not split into slices of {rows_per_slice} x {row_bytes}: "
            f"were they quantized as {name}, in groups of {group_size}?"
        )
    return rows.reshape(slices, rows_per_slice, row_bytes)
