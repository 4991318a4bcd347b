"""The sum of quantized pieces, quantized again."""

from typing import Any

import torch
from torch import Tensor

from ds_xpu.csrc.kernels.groups import Encoded
from ds_xpu.csrc.kernels.pack import PACK_BYTES
from ds_xpu.csrc.kernels.quantized_reduction import Arguments
from ds_xpu.ops.checks import check_count, check_tensor, readable
from ds_xpu.ops.dispatch import run
from ds_xpu.ops.divisor import DIVIDEND_LIMIT, divisor, long_divisor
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
from ds_xpu.ops.library import define
from ds_xpu.runtime import kernels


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
    _checked(codes, params, in_groups, out_groups, pieces, bits, symmetric)
    return _OP(codes, params, in_groups, out_groups, pieces, bits, bool(symmetric))


def _checked(
    codes: Tensor,
    params: Tensor,
    in_groups: int,
    out_groups: int,
    pieces: int,
    bits: int,
    symmetric: bool,
) -> tuple[Groups, Groups, int, tuple[int, ...]]:
    """The summands, the sums, how many pieces there are, and the shape of the sums' codes."""
    check_tensor("codes", codes, [torch.int8])
    check_count("pieces", pieces)
    elements = codes.numel() * codes_per_byte(bits)
    summands = split(elements, in_groups, bits, symmetric, "in_groups")
    if in_groups % pieces:
        raise ValueError(f"in_groups={in_groups} must be a multiple of pieces={pieces}")
    check_params(params, summands, codes.device)
    sums = split(elements // pieces, out_groups, bits, symmetric, "out_groups")
    return summands, sums, pieces, scaled_last_dimension("codes", codes, 1, pieces)


def _quantized_reduction(codes: Tensor, params: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    summands, sums, pieces, shape = _checked(codes, params, *options)
    inputs = (readable("codes", codes), readable("params", params))
    sum_codes, sum_params = run(_launch, fallback.reduce, *inputs, summands, sums, pieces)
    return sum_codes.view(shape), sum_params


def _fake(codes: Tensor, params: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    _, sums, _, shape = _checked(codes, params, *options)
    return sums.new_outputs(codes, shape)


_OP = define(
    "quantized_reduction(Tensor codes, Tensor params, SymInt in_groups, SymInt out_groups, "
    "SymInt pieces, int bits, bool symmetric) -> (Tensor, Tensor)",
    _quantized_reduction,
    _fake,
)


def _launch(
    codes: Tensor, params: Tensor, summands: Groups, sums: Groups, pieces: int
) -> tuple[Tensor, Tensor]:
    teams = Teams(codes.device, sums)
    strategy = _strategy(codes, summands, sums, teams)
    name = f"quantized_reduction_int{sums.bits}_{strategy}"
    kernel = kernels.load(codes.device, "quantized_reduction", name)
    sum_codes, sum_params = sums.new_outputs(codes)
    arguments = Arguments(
        out=Encoded(groups=teams.groups, codes=sum_codes, params=sum_params),
        codes=codes,
        params=params,
        in_group_size=long_divisor(summands.size),
        strips_per_in_group=divisor(summands.size // HELD_ELEMENTS if strategy == "striped" else 1),
        pieces=pieces,
        in_groups_per_piece=summands.number // pieces,
    )
    teams.launch(kernel, arguments)
    return sum_codes, sum_params


def _strategy(codes: Tensor, summands: Groups, sums: Groups, teams: Teams) -> str:
    """The fastest kernel that serves. quantized_reduction.cpp says what a strip is."""
    regrouped = summands.size != sums.size
    in_strips = (
        not kernels.geometry(codes.device).cpu_layout
        and summands.size % HELD_ELEMENTS == sums.size % HELD_ELEMENTS == 0
        and codes.data_ptr() % PACK_BYTES == 0
    )
    if in_strips and teams.can_hold and not regrouped:
        return "held"
    if in_strips and sums.number * sums.size // HELD_ELEMENTS < DIVIDEND_LIMIT:
        return "striped"
    return "regrouped" if regrouped else "streamed"
