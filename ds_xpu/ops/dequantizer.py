"""Codes back to values."""

import struct

import torch
from torch import Tensor

from ds_xpu.ops.checks import FLOAT_NAMES, check_tensor
from ds_xpu.ops.dispatch import run
from ds_xpu.ops.fallback import quantizer as fallback
from ds_xpu.ops.groups import (
    PACK,
    Groups,
    Teams,
    check_params,
    codes_per_byte,
    scaled_last_dimension,
    split,
)
from ds_xpu.runtime import kernels

_ARGUMENTS = struct.Struct("4Q")
_ELEMENTS_PER_ITEM = 2 * PACK


def dequantize(
    codes: Tensor,
    params: Tensor,
    *,
    groups: int,
    bits: int = 8,
    symmetric: bool = True,
    dtype: torch.dtype = torch.float16,
) -> Tensor:
    """Undoes `quantize`: values in the codes' shape, the last dimension doubled for 4 bits."""
    check_tensor("codes", codes, [torch.int8])
    if dtype not in FLOAT_NAMES:
        raise TypeError(f"dtype must be {' or '.join(map(str, FLOAT_NAMES))}, not {dtype}")
    shape = scaled_last_dimension("codes", codes, codes_per_byte(bits), 1)
    layout = split(codes.numel() * codes_per_byte(bits), groups, bits, symmetric)
    check_params(params, layout, codes.device)
    inputs = (codes.contiguous(), params.contiguous(), None)
    return run(_launch, fallback.dequantize, *inputs, layout, dtype).view(shape)


def dequantize_unsigned(
    codes: Tensor, scales: Tensor, minimums: Tensor, *, bits: int = 8
) -> Tensor:
    """DeepSpeed's inference format, code / scale + minimum, as fp16 with a row for each group."""
    check_tensor("codes", codes, [torch.uint8, torch.int8])
    check_tensor("scales", scales, [torch.float16], codes.device)
    check_tensor("minimums", minimums, [torch.float16], codes.device)
    if minimums.numel() != scales.numel():
        raise ValueError(f"there are {minimums.numel()} minimums for {scales.numel()} scales")
    elements = codes.numel() * codes_per_byte(bits)
    layout = split(elements, scales.numel(), bits, False, "len(scales)")
    inputs = (codes.contiguous(), scales.contiguous(), minimums.contiguous())
    return run(_launch, fallback.dequantize, *inputs, layout, torch.float16)


def _launch(
    codes: Tensor, params: Tensor, minimums: Tensor | None, groups: Groups, dtype: torch.dtype
) -> Tensor:
    code_type = f"{'int' if minimums is None else 'uint'}{groups.bits}"
    name = f"dequantize_{code_type}_{FLOAT_NAMES[dtype]}"
    kernel = kernels.load(codes.device, "dequantize", name)
    output = codes.new_empty((groups.number, groups.size), dtype=dtype)
    tensors = (codes, output, params, minimums)
    addresses = (0 if tensor is None else tensor.data_ptr() for tensor in tensors)
    Teams(codes.device, groups, _ELEMENTS_PER_ITEM).launch(kernel, _ARGUMENTS.pack(*addresses))
    return output
