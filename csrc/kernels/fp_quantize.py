"""The argument of fp_quantize.cpp."""

from typing import NamedTuple

from ds_xpu.csrc.fields import Address, Float, UInt32, UInt64
from ds_xpu.csrc.kernels.groups import Groups

# A group whose largest value is smaller counts as having this one. Its multiplier then stays
# finite, and its scale normal.
LEAST_REACH: Float = 2.0**-90


class Arguments(NamedTuple):
    groups: Groups
    input: Address
    rows: Address
    seed: UInt64
    stochastic: UInt32
    exponent_bits: UInt32
    largest_in_units: Float
    over_largest: Float  # 1 / the format's largest value
