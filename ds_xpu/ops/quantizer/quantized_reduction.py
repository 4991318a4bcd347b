"""The sum of quantized pieces, quantized again."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ds_xpu.ops.core.cases import Case, Problem, Spread, cases_for
from ds_xpu.ops.core.checks import check_count, check_tensor, readable
from ds_xpu.ops.core.dispatch import run
from ds_xpu.ops.core.library import define
from ds_xpu.ops.quantizer.dequantize import dequantize_fallback
from ds_xpu.ops.quantizer.groups import (
    DIVIDEND_LIMIT,
    HELD_ELEMENTS,
    Groups,
    Teams,
    check_params,
    codes_per_byte,
    divisor,
    long_divisor,
    scaled_last_dimension,
    split,
)
from ds_xpu.ops.quantizer.quantize import GROUP_SIZES, codes_and_scales, quantize_fallback
from ds_xpu.runtime import kernels
from ds_xpu.runtime.declarations import declared

_CPP = declared("quantized_reduction.cpp")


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
    sum_codes, sum_params = run(_launch, reduction_fallback, *inputs, summands, sums, pieces)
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
    arguments = _CPP.Arguments(
        out=_CPP.Encoded(groups=teams.groups, codes=sum_codes, params=sum_params),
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
        and codes.data_ptr() % _CPP.PACK_BYTES == 0
    )
    if in_strips and teams.can_hold and not regrouped:
        return "held"
    if in_strips and sums.number * sums.size // HELD_ELEMENTS < DIVIDEND_LIMIT:
        return "striped"
    return "regrouped" if regrouped else "streamed"


def reduction_fallback(
    codes: Tensor, params: Tensor, summands: Groups, sums: Groups, pieces: int
) -> tuple[Tensor, Tensor]:
    values = dequantize_fallback(codes, params, None, summands, torch.float32)
    return quantize_fallback(values.view(pieces, -1).sum(dim=0), sums, (1, 1, 1))


# They add up to a power of two, so the sum has the pieces' own codes.
_PIECE_SCALES = (1, 2, 5, 8)
_SHORT, _LONG = GROUP_SIZES["held"], GROUP_SIZES["streamed"]
# The kernel, and the input's and output's group sizes that lead to it.
_GROUP_SIZES = (
    ("held", _SHORT, _SHORT),
    ("striped", _LONG, _LONG),
    ("striped", _SHORT, _LONG),
    ("streamed", 16, 16),
    ("regrouped", 16, _SHORT),
)


@cases_for("quantized_reduction")
def _cases() -> Iterator[Case]:
    for bits in (8, 4):
        for strategy, size, out_size in _GROUP_SIZES:
            yield Case(
                f"quantized_reduction int{bits} /{size} /{out_size}",
                [f"quantized_reduction_int{bits}_{strategy}"],
                partial(_problem, bits, size, out_size),
            )


def _problem(bits: int, group_size: int, out_group_size: int, spread: Spread) -> Problem:
    codes, scales = map(spread, codes_and_scales(bits, group_size))
    pieces = len(_PIECE_SCALES)
    factors = torch.tensor(_PIECE_SCALES, dtype=torch.float32, device=scales.device)
    scales.view(pieces, -1).mul_(factors[:, None])
    out_groups = len(scales) // pieces * group_size // out_group_size
    reduce = partial(quantized_reduction, in_groups=len(scales), out_groups=out_groups)
    return Problem(partial(reduce, codes, scales, pieces=pieces, bits=bits), [codes, scales])
