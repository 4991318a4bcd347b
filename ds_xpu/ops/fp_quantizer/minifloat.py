"""The FP quantizer's formats and rows: minifloat.hpp, seen from the host."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ds_xpu.ops.core.checks import check_count, check_tensor
from ds_xpu.ops.quantizer.groups import MAX_GROUPS, Groups

SCALE_BYTES = 4


class Format(NamedTuple):
    exponent_bits: int
    mantissa_bits: int

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def largest(self) -> float:
        return 2.0 ** (2 ** (self.exponent_bits - 1)) * (2 - 2.0**-self.mantissa_bits)

    @property
    def unit(self) -> float:
        """Half of the smallest normal value."""
        return 2.0 ** (1 - 2 ** (self.exponent_bits - 1))

    def row_bytes(self, group_size: int) -> int:
        return (group_size * self.bits + 7) // 8 + SCALE_BYTES

    def groups(self, elements: int, group_size: int) -> Groups:
        check_count("group_size", group_size)
        if elements % group_size:
            raise ValueError(f"{elements} elements do not split into groups of {group_size}")
        if elements // group_size > MAX_GROUPS:
            raise ValueError(f"groups of {group_size} would be more than {MAX_GROUPS}")
        return Groups(elements // group_size, group_size, self.bits, symmetric=True)


FORMATS = {
    "e4m3": Format(4, 3),
    "e5m2": Format(5, 2),
    "e3m2": Format(3, 2),
    "e4m7": Format(4, 7),
    "e2m1": Format(2, 1),
}


def format_named(name: str) -> Format:
    if not isinstance(name, str) or name.lower() not in FORMATS:
        raise ValueError(f"format must be one of {', '.join(FORMATS)}, not {name!r}")
    return FORMATS[name.lower()]


def check_out(
    out: Tensor, dtypes: Collection[torch.dtype], device: torch.device, elements: int
) -> None:
    check_tensor("out", out, dtypes, device)
    if out.numel() != elements:
        raise ValueError(f"out has {out.numel()} elements, but the result has {elements}")
    if not out.is_contiguous():
        raise ValueError(f"out has strides {out.stride()}, but must be contiguous")


def recut(fields: Tensor, width: int, new_width: int, count: int) -> Tensor:
    """Reads each row as a little-endian bit stream, and gives its first `count` new fields."""
    # Every width divides 24, so no field straddles two such words.
    shifts, new_shifts = (
        torch.arange(0, 24, step, dtype=torch.int32, device=fields.device)
        for step in (width, new_width)
    )
    fields = pad(fields, (0, -fields.shape[1] % len(shifts))).view(len(fields), -1, len(shifts))
    words = (fields << shifts).sum(dim=2, keepdim=True, dtype=torch.int32)
    return (words >> new_shifts & (2**new_width - 1)).flatten(1)[:, :count]
