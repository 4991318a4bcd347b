"""The FP quantizer in torch ops. csrc/kernels/minifloat.hpp explains the arithmetic."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ds_xpu.csrc.kernels.fp_quantize import LEAST_REACH
from ds_xpu.ops.fallback.noise import draws
from ds_xpu.ops.groups import Groups
from ds_xpu.ops.minifloat import SCALE_BYTES, Format

_TWO_BITS = 0x40000000


def quantize(x: Tensor, rows: Tensor, coding: Format, groups: Groups, seed: int | None) -> None:
    values = x.view(groups.number, -1).float()
    magnitudes = values.abs()
    largest = magnitudes.amax(dim=1, keepdim=True).nan_to_num(torch.inf, torch.inf)
    reach = largest.clamp(min=LEAST_REACH)
    multiplier = torch.full_like(reach, coding.largest / coding.unit) / reach
    units = magnitudes * multiplier
    z = torch.maximum(2 * units, units + 2).view(torch.int32)

    dropped = 23 - coding.mantissa_bits
    carry: Tensor | int = 1 << (dropped - 1)
    if seed is not None:
        group = torch.arange(groups.number, device=x.device)[:, None]
        carry = (draws(seed, group, 0, values[0])[0].int() & 0xFFF0 | 8) << (dropped - 16)
    sign = 1 << (coding.bits - 1)
    codes = (z + carry) >> dropped & (sign - 1) | values.signbit().int() * sign

    rows = rows.view(groups.number, -1)
    rows[:, :-SCALE_BYTES] = _recut(codes, coding.bits, 8, rows.shape[1] - SCALE_BYTES)
    scales = torch.where(largest == 0, 0, reach * (1 / coding.largest))
    rows[:, -SCALE_BYTES:] = scales.view(torch.uint8)


def dequantize(
    rows: Tensor, out: Tensor, indexes: Tensor | None, coding: Format, groups: Groups
) -> None:
    rows = (rows if indexes is None else rows[indexes]).view(groups.number, -1)
    codes = _recut(rows[:, :-SCALE_BYTES].int(), 8, coding.bits, groups.size)
    scales = rows[:, -SCALE_BYTES:].clone(memory_format=torch.contiguous_format)
    sign = 1 << (coding.bits - 1)
    z = ((codes & (sign - 1)) << (23 - coding.mantissa_bits) | _TWO_BITS).view(torch.float32)
    magnitudes = torch.minimum(z / 2, z - 2) * (scales.view(torch.float32) * coding.unit)
    out.view(groups.number, -1).copy_(torch.where(codes < sign, magnitudes, -magnitudes))


def _recut(fields: Tensor, width: int, new_width: int, count: int) -> Tensor:
    """Reads each row as a little-endian bit stream, and gives its first `count` new fields."""
    # Every width divides 24, so no field straddles two such words.
    shifts, new_shifts = (
        torch.arange(0, 24, step, dtype=torch.int32, device=fields.device)
        for step in (width, new_width)
    )
    fields = pad(fields, (0, -fields.shape[1] % len(shifts))).view(len(fields), -1, len(shifts))
    words = (fields << shifts).sum(dim=2, keepdim=True, dtype=torch.int32)
    return (words >> new_shifts & (2**new_width - 1)).flatten(1)[:, :count]
