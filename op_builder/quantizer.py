"""The op module behind ZeRO++ and DeepSpeed's inference weight quantization."""

import enum
import math
from functools import lru_cache

import torch
from torch import Tensor

from ds_xpu import ops
from ds_xpu.ops.core.checks import check_count
from ds_xpu.ops.quantizer.groups import codes_per_byte


class QuantizationType(enum.IntEnum):
    Symmetric = 0
    Asymmetric = 1


Symmetric, Asymmetric = QuantizationType.Symmetric, QuantizationType.Asymmetric

# DeepSpeed takes quantized gradients back through `dequantize`, whose fp16 would flush a bf16 or
# fp32 gradient under 3e-8 to zero and overflow above 65504. Their params carry a third dimension,
# which survives the all-to-alls in between and asks for fp32 instead.
_WIDE_RANGE_DIMENSIONS = 3


def quantize(x: Tensor, groups: int, bits: int, kind: QuantizationType) -> list[Tensor]:
    codes, params = ops.quantize(x, groups=groups, bits=bits, symmetric=_is_symmetric(kind))
    # ZeRO-3 gathers the scales into a flat buffer, which gloo refuses for a column.
    return [codes, params.squeeze(1)]


def dequantize(
    codes: Tensor, params: Tensor, groups: int, bits: int, kind: QuantizationType
) -> Tensor:
    dtype = torch.float32 if params.dim() == _WIDE_RANGE_DIMENSIONS else torch.float16
    symmetric = _is_symmetric(kind)
    return ops.dequantize(codes, params, groups=groups, bits=bits, symmetric=symmetric, dtype=dtype)


def dequantize_fp32(
    codes: Tensor, params: Tensor, groups: int, bits: int, kind: QuantizationType
) -> Tensor:
    return ops.dequantize(
        codes, params, groups=groups, bits=bits, symmetric=_is_symmetric(kind), dtype=torch.float32
    )


def swizzle_quant(
    x: Tensor,
    groups: int,
    bits: int,
    kind: QuantizationType,
    pipeline_size: int,
    nodes: int,
    devices_per_node: int,
) -> list[Tensor]:
    counts = {"pipeline_size": pipeline_size, "nodes": nodes, "devices_per_node": devices_per_node}
    for name, count in {"groups": groups, **counts}.items():
        check_count(name, count)
    codes, params = ops.swizzle_quant(
        x,
        groups=_usable_groups(x.numel(), groups, math.prod(counts.values()), bits),
        nodes=nodes,
        devices_per_node=devices_per_node,
        slices=pipeline_size,
        bits=bits,
        symmetric=_is_symmetric(kind),
    )
    return [codes, params if x.dtype == torch.float16 else params.unsqueeze(2)]


def quantized_reduction(
    codes: Tensor,
    params: Tensor,
    in_groups: int,
    out_groups: int,
    bits: int,
    kind: QuantizationType,
    devices_per_node: int,
) -> list[Tensor]:
    check_count("devices_per_node", devices_per_node)
    # ZeRO++ repeats the counts that it gave swizzle_quant, which may have chosen others.
    if (
        params.dim() > 1
        and len(params) != in_groups
        and out_groups == in_groups // devices_per_node
    ):
        in_groups, out_groups = len(params), len(params) // devices_per_node
    sum_codes, sum_params = ops.quantized_reduction(
        codes,
        params,
        in_groups=in_groups,
        out_groups=out_groups,
        pieces=devices_per_node,
        bits=bits,
        symmetric=_is_symmetric(kind),
    )
    wide_range = params.dim() == _WIDE_RANGE_DIMENSIONS
    return [sum_codes, sum_params.unsqueeze(2) if wide_range else sum_params]


def dequantize_int4_to_half_experimental(
    codes: Tensor, scales: Tensor, minimums: Tensor, num_groups: int, group_size: int
) -> Tensor:
    return _dequantize_unsigned(codes, scales, minimums, num_groups, group_size, bits=4)


def dequantize_int8_to_half_experimental(
    codes: Tensor, scales: Tensor, minimums: Tensor, num_groups: int, group_size: int
) -> Tensor:
    return _dequantize_unsigned(codes, scales, minimums, num_groups, group_size, bits=8)


def _dequantize_unsigned(
    codes: Tensor, scales: Tensor, minimums: Tensor, num_groups: int, group_size: int, bits: int
) -> Tensor:
    elements = codes.numel() * codes_per_byte(bits)
    if (scales.numel(), elements) != (num_groups, num_groups * group_size):
        raise ValueError(
            f"num_groups={num_groups} and group_size={group_size} do not describe "
            f"{elements} codes with {scales.numel()} scales"
        )
    return ops.dequantize_unsigned(codes, scales, minimums, bits=bits)


def _is_symmetric(kind: QuantizationType) -> bool:
    return QuantizationType(kind) is Symmetric


@lru_cache(maxsize=1024)
def _usable_groups(elements: int, wanted: int, parts: int, bits: int) -> int:
    """The count whose group size is nearest the wanted one, with no group or byte in two parts.

    ZeRO++ asks for a group for each row or column, whatever the number of ranks.
    """
    per_byte = codes_per_byte(bits)
    if not elements or elements % wanted:
        raise ValueError(f"{elements} elements do not split into groups={wanted} equal groups")
    part_bytes, left_over = divmod(elements, parts * per_byte)
    if left_over:
        raise ValueError(
            f"{elements} elements of {bits} bits do not split into whole bytes for "
            f"pipeline_size x nodes x devices_per_node = {parts} parts"
        )
    small = [n for n in range(1, math.isqrt(part_bytes) + 1) if part_bytes % n == 0]
    counts = [parts * per_part for n in small for per_part in (n, part_bytes // n)]
    return min(counts, key=lambda count: abs(math.log(count / wanted)))
