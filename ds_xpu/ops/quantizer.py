"""Group-wise quantization, in the format of DeepSpeed's CUDA kernels."""

import struct

import torch
from torch import Tensor

from ds_xpu.ops.checks import FLOAT_NAMES, check_count, check_tensor
from ds_xpu.ops.dispatch import run
from ds_xpu.ops.fallback import quantizer as fallback
from ds_xpu.ops.groups import PACK, Groups, Teams, codes_per_byte, scaled_last_dimension, split
from ds_xpu.runtime import kernels

_ARGUMENTS = struct.Struct("3Q 10I")


def quantize(
    x: Tensor, *, groups: int, bits: int = 8, symmetric: bool = True
) -> tuple[Tensor, Tensor]:
    """int8 codes in x's shape, its last dimension halved for 4 bits, and each group's params."""
    check_tensor("x", x, FLOAT_NAMES)
    shape = scaled_last_dimension("x", x, 1, codes_per_byte(bits))
    layout = split(x.numel(), groups, bits, symmetric)
    codes, params = run(_launch, fallback.quantize, x.contiguous(), layout, (1, 1, 1))
    return codes.view(shape), params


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
    check_tensor("x", x, FLOAT_NAMES)
    parts = {"nodes": nodes, "devices_per_node": devices_per_node, "slices": slices}
    for name, count in parts.items():
        check_count(name, count)
    layout = split(x.numel(), groups, bits, symmetric)
    if groups % (nodes * devices_per_node * slices):
        factors = " x ".join(f"{name}={count}" for name, count in parts.items())
        raise ValueError(f"groups={groups} must be a multiple of {factors}")
    order = (nodes, devices_per_node, slices)
    return run(_launch, fallback.quantize, x.contiguous(), layout, order)


def _launch(x: Tensor, groups: Groups, order: tuple[int, int, int]) -> tuple[Tensor, Tensor]:
    teams = Teams(x.device, groups)
    aligned = groups.size % PACK == 0 and x.data_ptr() % 16 == 0
    strategy = "held" if teams.can_hold and aligned else "streamed"
    name = f"quantize_{FLOAT_NAMES[x.dtype]}_int{groups.bits}_{strategy}"
    kernel = kernels.load(x.device, "quantize", name)
    codes = x.new_empty(groups.code_bytes, dtype=torch.int8)
    params = x.new_empty(groups.params_shape, dtype=torch.float32)
    nodes, devices_per_node, slices = order
    per_slice = groups.number // (nodes * devices_per_node * slices)
    divisors = (*_divisor(per_slice), *_divisor(nodes), *_divisor(devices_per_node))
    addresses = (codes.data_ptr(), params.data_ptr(), x.data_ptr())
    teams.launch(kernel, _ARGUMENTS.pack(*addresses, *divisors, slices))
    return codes, params


def _divisor(value: int) -> tuple[int, int, int]:
    """With `value`, a multiplier and a shift that divide by it any number below 2^31."""
    shift = 31 + (value - 1).bit_length()
    return value, -(-(1 << shift) // value), shift
