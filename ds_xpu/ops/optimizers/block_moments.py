"""The stored form of 8-bit moments, in torch ops. block_moments.hpp describes it."""

import torch
from torch import Tensor

from ds_xpu.ops.core.checks import check_plain
from ds_xpu.runtime.declarations import declared

_CPP = declared("block_moments.hpp")
BLOCK_SIZE = _CPP.BLOCK_SIZE

# Keeps the temporaries small beside a partition that may fill most of a device.
_BLOCKS_AT_ONCE = 2**13
_HALF_A_DRAW = 2**15


def block_count(param: Tensor) -> int:
    return -(-param.numel() // BLOCK_SIZE)


def zeros(param: Tensor) -> tuple[Tensor, Tensor]:
    """The codes and scales of moments that are all zero."""
    codes = torch.zeros(block_count(param), BLOCK_SIZE, dtype=torch.int16, device=param.device)
    scale = _CPP.LEAST_SHIFT << 8 | _CPP.LEAST_EXPONENT
    return codes, codes.new_full([len(codes)], scale, dtype=torch.int32)


def check_codes(name: str, codes: Tensor, param: Tensor) -> None:
    _check(name, codes, torch.int16, (block_count(param), BLOCK_SIZE), param)
    if codes.data_ptr() % _CPP.PACK_BYTES:
        raise ValueError(f"{name} must start at a multiple of {_CPP.PACK_BYTES} bytes")


def check_scales(name: str, scales: Tensor, param: Tensor) -> None:
    _check(name, scales, torch.int32, (block_count(param),), param)


def _check(name: str, tensor: Tensor, dtype: torch.dtype, shape: tuple, param: Tensor) -> None:
    check_plain(name, tensor, [dtype], param.device)
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but its parameter needs {shape}")


def decode(codes: Tensor, scales: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The first `size` elements of both moments, flat and in fp32."""
    m, v = (torch.empty_like(codes, dtype=torch.float32) for _ in range(2))
    for start in range(0, len(codes), _BLOCKS_AT_ONCE):
        blocks = slice(start, start + _BLOCKS_AT_ONCE)
        m[blocks], v[blocks] = _decode_blocks(codes[blocks].int(), scales[blocks, None])
    return m.view(-1)[:size], v.view(-1)[:size]


def encode(
    m: Tensor,
    v: Tensor,
    codes: Tensor,
    scales: Tensor,
    draws: tuple[Tensor, Tensor] | None = None,
) -> None:
    """Fills `codes` and `scales` from flat moments. Without 16-bit `draws`, rounds to nearest."""
    for start in range(0, len(codes), _BLOCKS_AT_ONCE):
        blocks = slice(start, start + _BLOCKS_AT_ONCE)
        elements = slice(start * BLOCK_SIZE, blocks.stop * BLOCK_SIZE)
        moments = [_in_blocks(each[elements].to(codes.device, torch.float32)) for each in (m, v)]
        noise = [_in_blocks(each[elements]) for each in draws] if draws else [_HALF_A_DRAW] * 2
        codes[blocks], scales[blocks] = _encode_blocks(*moments, *noise)


def _in_blocks(flat: Tensor) -> Tensor:
    return torch.nn.functional.pad(flat, (0, -len(flat) % BLOCK_SIZE)).view(-1, BLOCK_SIZE)


def _power_of_two(exponent_field: Tensor) -> Tensor:
    return (exponent_field << 23).int().view(torch.float32)


def _unit_exponent(second_moment_bits: Tensor) -> Tensor:
    return (second_moment_bits >> 24) + 64


def _decode_blocks(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    first, shift, exponent = scales >> 16 & 0xFFFF, scales >> 8 & 0xFF, scales & 0xFF
    high, steps = codes >> 8 & 0xFF, codes << 24 >> 24
    bits = torch.where(high == 0, 0, (high + first - 1) << shift)
    return steps * _power_of_two(_unit_exponent(bits) + exponent - 127), bits.view(torch.float32)


def _encode_blocks(
    m: Tensor, v: Tensor, m_noise: Tensor | int, v_noise: Tensor | int
) -> tuple[Tensor, Tensor]:
    least = m.abs().view(torch.int32).clamp(max=_CPP.LEAST_LIVE_BITS)
    bits = v.abs().view(torch.int32).clamp(max=_CPP.MOST_BITS).maximum(least).long()
    high = bits.amax(dim=1, keepdim=True)
    low = torch.where(bits == 0, high, bits).amin(dim=1, keepdim=True)
    shifts = torch.arange(_CPP.LEAST_SHIFT, 24, device=m.device)
    too_fine = (high + (1 << shifts) - 1 >> shifts) - (low >> shifts) > 254
    shift = _CPP.LEAST_SHIFT + too_fine.sum(dim=1, keepdim=True)
    first, points = low >> shift, bits + (v_noise << shift >> 16) >> shift

    ratio = m * _power_of_two(254 - _unit_exponent(points << shift))
    ratio = ratio.nan_to_num(-_CPP.LARGEST_CODE).clamp(-_CPP.LARGEST_CODE, _CPP.LARGEST_CODE)
    largest = ratio.abs().amax(dim=1, keepdim=True)
    exponent = (largest.view(torch.int32) >> 23).clamp(min=_CPP.LEAST_EXPONENT + 6) - 6
    exponent += largest > _CPP.LARGEST_CODE * _power_of_two(exponent)
    fixed = (ratio * _power_of_two(254 + 14 - exponent)).round().long()
    steps = fixed + (m_noise >> 2) >> 14

    codes = (points - first + 1).clamp(min=0) << 8 | steps & 0xFF
    return codes.short(), (first << 16 | shift << 8 | exponent).int().view(-1)
