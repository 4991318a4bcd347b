from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor

from ds_xpu.ops.cases import PATTERN_LENGTH, Case, Problem, Spread, positions
from ds_xpu.ops.checks import FLOAT_NAMES
from ds_xpu.ops.quantize import quantize, swizzle_quant

# A work-group keeps the first in registers, and reads the second twice.
GROUP_SIZES = {"held": 2048, "streamed": PATTERN_LENGTH // 2}


def cases() -> Iterator[Case]:
    for bits in (8, 4):
        for (dtype, name), (strategy, size) in product(FLOAT_NAMES.items(), GROUP_SIZES.items()):
            kernel = f"quantize_{name}_int{bits}_{strategy}"
            make = partial(_quantize, dtype, bits, size)
            yield Case(f"quantize {name} int{bits} /{size}", [kernel], make)
        kernel = f"quantize_fp16_int{bits}_held"
        yield Case(f"swizzle_quant int{bits}", [kernel], partial(_swizzle, bits))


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


def _quantize(dtype: torch.dtype, bits: int, group_size: int, spread: Spread) -> Problem:
    x = spread(_values(bits).to(dtype))
    return Problem(partial(quantize, x, groups=len(x) // group_size, bits=bits), [x])


def _swizzle(bits: int, spread: Spread) -> Problem:
    """Two nodes of two devices: the parts come out in the order 0, 2, 1, 3."""
    x = spread(_values(bits).half())
    part_scales = torch.tensor([1, 2, 4, 8], dtype=torch.float32, device=x.device)
    x.view(4, -1).mul_(part_scales[:, None])
    groups = len(x) // GROUP_SIZES["held"]

    def run() -> tuple[Tensor, ...]:
        codes, params = swizzle_quant(x, groups=groups, nodes=2, devices_per_node=2, bits=bits)
        return codes, params.view(2, 2, -1) / part_scales.view(2, 2, 1).transpose(0, 1)

    return Problem(run, [x])
