"""The quantizer in torch ops. csrc/kernels/encode.hpp gives the reasons for its special cases."""

import torch
from torch import Tensor

from ds_xpu.csrc.kernels.groups import SMALLEST_SCALE, TOO_LARGE_TO_DOUBLE
from ds_xpu.ops.groups import Groups


def quantize(x: Tensor, groups: Groups, order: tuple[int, int, int]) -> tuple[Tensor, Tensor]:
    values = x.view(*order, -1).permute(2, 1, 0, 3).reshape(groups.number, -1).float()
    low, high = values.aminmax(dim=1, keepdim=True)
    if groups.symmetric:
        constant = (low == high) & (low > 0) & (low < TOO_LARGE_TO_DOUBLE)
        reach = torch.where(constant, 2 * high, torch.maximum(-low, high))
        offset = torch.zeros_like(reach)
    else:
        reach, offset = high / 2 - low / 2, high / 2 + low / 2
    levels = 2 ** (groups.bits - 1)
    scale = torch.where(reach == 0, 1.0, (reach / levels).clamp(min=SMALLEST_SCALE))
    scaled = (values - offset) * scale.reciprocal()
    codes = scaled.round_().clamp_(-levels, levels - 1).to(torch.int8).view(-1)
    if groups.bits == 4:
        codes = (codes[0::2] << 4) | (codes[1::2] & 0xF)
    return codes, scale if groups.symmetric else torch.cat([scale, offset], dim=1)


def dequantize(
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


def reduce(
    codes: Tensor, params: Tensor, summands: Groups, sums: Groups, pieces: int
) -> tuple[Tensor, Tensor]:
    values = dequantize(codes, params, None, summands, torch.float32)
    return quantize(values.view(pieces, -1).sum(dim=0), sums, (1, 1, 1))
