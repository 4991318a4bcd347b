"""Quantization groups, as groups.hpp and encode.hpp take them."""

from typing import NamedTuple

from ds_xpu.csrc.fields import Address, Float, Int32, Int64, UInt32

GPU_CODES_PER_PACK: Int32 = 8
# A "held" kernel keeps a group in its team's registers, this many packs in each item. It serves
# groups that are aligned, whole packs, and small enough. "Streamed" kernels serve any.
HELD_PACKS: Int32 = 4
# Keeps a scale's reciprocal finite.
SMALLEST_SCALE: Float = 2.0**-126
# From here up, twice a value would overflow.
TOO_LARGE_TO_DOUBLE: Float = 2.0**127


class Groups(NamedTuple):
    size: Int64
    number: UInt32
    team_shift: Int32  # a team has 2^team_shift items
    per_work_group: Int32  # on a GPU, one for each team
    symmetric: Int32


class Encoded(NamedTuple):
    """Where encoded groups go."""

    groups: Groups
    codes: Address
    params: Address
