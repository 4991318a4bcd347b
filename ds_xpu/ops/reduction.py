"""The sum of quantized pieces, quantized again."""

import struct

import torch
from torch import Tensor

from ds_xpu.ops.checks import check_count, check_tensor
from ds_xpu.ops.dispatch import run
from ds_xpu.ops.fallback import quantizer as fallback
from ds_xpu.ops.groups import (
    HELD_ELEMENTS,
    Groups,
    Teams,
    check_params,
    codes_per_byte,
    scaled_last_dimension,
    split,
)
from ds_xpu.runtime import kernels

_ARGUMENTS = struct.Struct("4Q q 2i")


def quantized_reduction(
    codes: Tensor,
    params: Tensor,
    *,
    in_groups: int,
    out_groups: int,
    pieces: int,
    bits: int = 8,
    symmetric: bool = True,
) -> tuple[Tensor, Tensor]:
    """Sums, in fp32, the equal `pieces` that lie end to end in `codes`. `in_groups` counts all."""
    check_tensor("codes", codes, [torch.int8])
    check_count("pieces", pieces)
    elements = codes.numel() * codes_per_byte(bits)
    summands = split(elements, in_groups, bits, symmetric, "in_groups")
    if in_groups % pieces:
        raise ValueError(f"in_groups={in_groups} must be a multiple of pieces={pieces}")
    check_params(params, summands, codes.device)
    sums = split(elements // pieces, out_groups, bits, symmetric, "out_groups")
    shape = scaled_last_dimension("codes", codes, 1, pieces)
    inputs = (codes.contiguous(), params.contiguous())
    sum_codes, sum_params = run(_launch, fallback.reduce, *inputs, summands, sums, pieces)
    return sum_codes.view(shape), sum_params


def _launch(
    codes: Tensor, params: Tensor, summands: Groups, sums: Groups, pieces: int
) -> tuple[Tensor, Tensor]:
    teams = Teams(codes.device, sums)
    if summands.size != sums.size:
        strategy = "regrouped"
    else:
        aligned = sums.size % HELD_ELEMENTS == 0 and codes.data_ptr() % 16 == 0
        strategy = "held" if teams.can_hold and aligned else "streamed"
    name = f"quantized_reduction_int{sums.bits}_{strategy}"
    kernel = kernels.load(codes.device, "quantized_reduction", name)
    sum_codes, sum_params = codes.new_empty(sums.code_bytes), params.new_empty(sums.params_shape)
    addresses = (tensor.data_ptr() for tensor in (sum_codes, sum_params, codes, params))
    arguments = _ARGUMENTS.pack(*addresses, summands.size, pieces, summands.number // pieces)
    teams.launch(kernel, arguments)
    return sum_codes, sum_params
