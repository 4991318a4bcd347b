"""A frozen partition as one run of bytes: its codes, and then their scales.

`ds_tensor` views the codes and its `ds_quant_scale` the scales, which is how DeepSpeed keeps int8.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ds_xpu.ops.quantizer import nf4
from ds_xpu.ops.quantizer.dequantize import dequantize_into
from ds_xpu.zero.section import Format

_INT8_GROUP, _LEAST_INT8_GROUP = 1024, 8
_ALIGNMENT, _VALUES_AT_ONCE = 16, 1 << 24
BYTES_PER_WEIGHT = {"int8": 1 + 4 / _INT8_GROUP, "nf4": 0.5 + 2 / nf4.BLOCK_SIZE}
DECODERS = {"int8": dequantize_into, "nf4": nf4.decode_into}


def packed_of(param: Any) -> Tensor | None:
    """The bytes, or None if the parameter is not encoded."""
    return getattr(getattr(param, "ds_tensor", None), "ds_xpu_packed", None)


def bytes_on_card(model: torch.nn.Module) -> int:
    found = map(packed_of, model.parameters())
    return sum(len(each) for each in found if each is not None and not each.is_cpu)


def format_of(param: Any) -> Format:
    return "nf4" if param.ds_tensor.dtype == torch.uint8 else "int8"


def format_for(size: int, wanted: Format) -> Format | None:
    """The nearest that a partition of this size can have."""
    if wanted == "nf4" and size % nf4.BLOCK_SIZE == 0:
        return "nf4"
    return "int8" if size % _LEAST_INT8_GROUP == 0 else None


def encode(values: Tensor, kind: Format) -> Tensor:
    """From a partition on the card."""
    parts = nf4.encode(values) if kind == "nf4" else _encode_int8(values)
    flat = [part.view(-1).view(torch.uint8) for part in parts]
    return torch.cat([*flat, flat[0].new_zeros(-sum(map(len, flat)) % _ALIGNMENT)])


def _encode_int8(values: Tensor) -> tuple[Tensor, Tensor]:
    """Unlike DeepSpeed's encoder, this gives the same codes again for decoded values."""
    group, codes, scales = math.gcd(len(values), _INT8_GROUP), [], []
    for part in values.view(-1, group).split(_VALUES_AT_ONCE // group):
        scales.append(part.abs().amax(1, keepdim=True).float() / 127)
        codes.append((part / scales[-1]).nan_to_num_(0).round_().to(torch.int8))
    return torch.cat(codes), torch.cat(scales)


def split(packed: Tensor, size: int, kind: Format, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The codes and the scales of `size` values."""
    if kind == "nf4":
        end = size // 2 + size // nf4.BLOCK_SIZE * dtype.itemsize
        return packed[: size // 2], packed[size // 2 : end].view(dtype)
    end = size + 4 * (size // math.gcd(size, _INT8_GROUP))
    return packed[:size].view(torch.int8), packed[size:end].view(torch.float32).view(-1, 1)


def decode_into(row: Tensor, packed: Tensor, kind: Format) -> Tensor:
    return DECODERS[kind](row, *split(packed, len(row), kind, row.dtype))


def decoded(param: Any, device: torch.device) -> Tensor:
    """This rank's partition."""
    row = torch.empty(param.partition_numel(), dtype=param.dtype, device=device)
    return decode_into(row, param.ds_tensor.ds_xpu_packed.to(device), format_of(param))


def rewrite(param: Any, values: Tensor) -> None:
    """Encodes new values in place. They may lack the partition's padding."""
    values = torch.nn.functional.pad(values, (0, param.partition_numel() - len(values)))
    param.ds_tensor.ds_xpu_packed.copy_(encode(values, format_of(param)))
