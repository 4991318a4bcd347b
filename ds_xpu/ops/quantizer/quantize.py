"""Group-wise quantization, in the format of DeepSpeed's CUDA kernels."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor

from ds_xpu.ops.core.cases import PATTERN_LENGTH, Case, Problem, Spread, cases_for, positions
from ds_xpu.ops.core.checks import FLOAT_NAMES, check_count, check_tensor, readable
from ds_xpu.ops.core.dispatch import run
from ds_xpu.ops.core.library import define
from ds_xpu.ops.quantizer.groups import (
    Groups,
    Teams,
    codes_per_byte,
    divisor,
    scaled_last_dimension,
    split,
)
from ds_xpu.runtime import kernels
from ds_xpu.runtime.declarations import declared

_CPP = declared("quantize.cpp")


# Nodes, devices per node and slices.
Order = tuple[int, int, int]


def quantize(
    x: Tensor, *, groups: int, bits: int = 8, symmetric: bool = True
) -> tuple[Tensor, Tensor]:
    """int8 codes in x's shape, its last dimension halved for 4 bits, and each group's params."""
    _checked(x, groups, bits, symmetric)
    return _QUANTIZE(x, groups, bits, bool(symmetric))


def swizzle_quant(
    x: Tensor,
    *,
    groups: int,
    nodes: int,
    devices_per_node: int,
    slices: int = 1,
    bits: int = 8,
    symmetric: bool = True,
) -> tuple[Tensor, Tensor]:
    """Quantizes x, read as [node][device][slice], into flat codes in [slice][device][node]."""
    order = (nodes, devices_per_node, slices)
    _checked_swizzle(x, groups, order, bits, symmetric)
    return _SWIZZLE_QUANT(x, groups, order, bits, bool(symmetric))


def _checked(x: Tensor, groups: int, bits: int, symmetric: bool) -> tuple[Groups, tuple[int, ...]]:
    check_tensor("x", x, FLOAT_NAMES)
    shape = scaled_last_dimension("x", x, 1, codes_per_byte(bits))
    return split(x.numel(), groups, bits, symmetric), shape


def _checked_swizzle(x: Tensor, groups: int, order: Order, bits: int, symmetric: bool) -> Groups:
    check_tensor("x", x, FLOAT_NAMES)
    nodes, devices_per_node, slices = order
    parts = {"nodes": nodes, "devices_per_node": devices_per_node, "slices": slices}
    for name, count in parts.items():
        check_count(name, count)
    layout = split(x.numel(), groups, bits, symmetric)
    if groups % (nodes * devices_per_node * slices):
        factors = " x ".join(f"{name}={count}" for name, count in parts.items())
        raise ValueError(f"groups={groups} must be a multiple of {factors}")
    return layout


def _quantize(x: Tensor, groups: int, bits: int, symmetric: bool) -> tuple[Tensor, Tensor]:
    layout, shape = _checked(x, groups, bits, symmetric)
    codes, params = run(_launch, quantize_fallback, readable("x", x), layout, (1, 1, 1))
    return codes.view(shape), params


def _fake_quantize(x: Tensor, groups: int, bits: int, symmetric: bool) -> tuple[Tensor, Tensor]:
    layout, shape = _checked(x, groups, bits, symmetric)
    return layout.new_outputs(x, shape)


def _swizzle_quant(
    x: Tensor, groups: int, order: Order, bits: int, symmetric: bool
) -> tuple[Tensor, Tensor]:
    layout = _checked_swizzle(x, groups, order, bits, symmetric)
    return run(_launch, quantize_fallback, readable("x", x), layout, order)


def _fake_swizzle_quant(
    x: Tensor, groups: int, order: Order, bits: int, symmetric: bool
) -> tuple[Tensor, Tensor]:
    return _checked_swizzle(x, groups, order, bits, symmetric).new_outputs(x)


_QUANTIZE = define(
    "quantize(Tensor x, SymInt groups, int bits, bool symmetric) -> (Tensor, Tensor)",
    _quantize,
    _fake_quantize,
)
_SWIZZLE_QUANT = define(
    "swizzle_quant(Tensor x, SymInt groups, SymInt[3] order, int bits, bool symmetric) "
    "-> (Tensor, Tensor)",
    _swizzle_quant,
    _fake_swizzle_quant,
)


def _launch(x: Tensor, groups: Groups, order: Order) -> tuple[Tensor, Tensor]:
    teams = Teams(x.device, groups)
    aligned = groups.size % _CPP.GPU_CODES_PER_PACK == 0 and x.data_ptr() % _CPP.PACK_BYTES == 0
    strategy = "held" if teams.can_hold and aligned else "streamed"
    name = f"quantize_{FLOAT_NAMES[x.dtype]}_int{groups.bits}_{strategy}"
    kernel = kernels.load(x.device, "quantize", name)
    codes, params = groups.new_outputs(x)
    nodes, devices_per_node, slices = order
    arguments = _CPP.Arguments(
        out=_CPP.Encoded(groups=teams.groups, codes=codes, params=params),
        input=x,
        groups_per_slice=divisor(groups.number // (nodes * devices_per_node * slices)),
        nodes=divisor(nodes),
        devices_per_node=divisor(devices_per_node),
        slices=slices,
    )
    teams.launch(kernel, arguments)
    return codes, params


def quantize_fallback(
    x: Tensor, groups: Groups, order: tuple[int, int, int]
) -> tuple[Tensor, Tensor]:
    """encode.hpp gives the reasons for the special cases."""
    values = x.view(*order, -1).permute(2, 1, 0, 3).reshape(groups.number, -1).float()
    low, high = values.aminmax(dim=1, keepdim=True)
    if groups.symmetric:
        constant = (low == high) & (low > 0) & (low < _CPP.TOO_LARGE_TO_DOUBLE)
        reach = torch.where(constant, 2 * high, torch.maximum(-low, high))
        offset = torch.zeros_like(reach)
    else:
        reach, offset = high / 2 - low / 2, high / 2 + low / 2
    levels = 2 ** (groups.bits - 1)
    scale = torch.where(reach == 0, 1.0, (reach / levels).clamp(min=_CPP.SMALLEST_SCALE))
    scaled = (values - offset) * scale.reciprocal()
    codes = scaled.round_().clamp_(-levels, levels - 1).to(torch.int8).view(-1)
    if groups.bits == 4:
        codes = (codes[0::2] << 4) | (codes[1::2] & 0xF)
    return codes, scale if groups.symmetric else torch.cat([scale, offset], dim=1)


# A work-group keeps the first in registers, and reads the second twice.
GROUP_SIZES = {"held": 2048, "streamed": PATTERN_LENGTH // 2}


@cases_for("quantize")
def _cases() -> Iterator[Case]:
    for bits in (8, 4):
        for (dtype, name), (strategy, size) in product(FLOAT_NAMES.items(), GROUP_SIZES.items()):
            kernel = f"quantize_{name}_int{bits}_{strategy}"
            make = partial(_problem, dtype, bits, size)
            yield Case(f"quantize {name} int{bits} /{size}", [kernel], make)
        kernel = f"quantize_fp16_int{bits}_held"
        yield Case(f"swizzle_quant int{bits}", [kernel], partial(_swizzle_problem, bits))


def codes_and_scales(bits: int, group_size: int) -> tuple[Tensor, Tensor]:
    """Packed. Every group holds the lowest code, so that its scale comes out as a power of two."""
    codes = _levels(bits)
    packed = codes if bits == 8 else codes[0::2] * 16 + (codes[1::2] & 15)
    return packed.to(torch.int8), _scales()[::group_size].contiguous()


def _levels(bits: int) -> Tensor:
    return positions() * 7 % 257 % 2**bits - 2 ** (bits - 1)


def _scales() -> Tensor:
    return 0.5 / (1 + 3 * (positions() * 2 // PATTERN_LENGTH)).float()


def _values(bits: int) -> Tensor:
    """Some lie between two codes. Scaling is exact, so that even a tie has one right answer."""
    levels = _levels(bits).float()
    return (levels - levels.sign() * (positions() % 4).float() / 4) * _scales()


def _problem(dtype: torch.dtype, bits: int, group_size: int, spread: Spread) -> Problem:
    x = spread(_values(bits).to(dtype))
    return Problem(partial(quantize, x, groups=len(x) // group_size, bits=bits), [x])


def _swizzle_problem(bits: int, spread: Spread) -> Problem:
    """Two nodes of two devices: the parts come out in the order 0, 2, 1, 3."""
    x = spread(_values(bits).half())
    part_scales = torch.tensor([1, 2, 4, 8], dtype=torch.float32, device=x.device)
    x.view(4, -1).mul_(part_scales[:, None])
    groups = len(x) // GROUP_SIZES["held"]

    def run() -> tuple[Tensor, ...]:
        codes, params = swizzle_quant(x, groups=groups, nodes=2, devices_per_node=2, bits=bits)
        return codes, params.view(2, 2, -1) / part_scales.view(2, 2, 1).transpose(0, 1)

    return Problem(run, [x])
