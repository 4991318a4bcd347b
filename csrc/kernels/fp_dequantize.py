"""The argument of fp_dequantize.cpp."""

from typing import NamedTuple

from ds_xpu.csrc.fields import Address, Float, Int32, UInt32
from ds_xpu.csrc.kernels.groups import Groups

PACKS_AT_ONCE: Int32 = 4


class Arguments(NamedTuple):
    groups: Groups  # of the output
    rows: Address
    output: Address
    indexes: Address  # int32, or none to take every row
    rows_per_slice: UInt32
    exponent_bits: UInt32
    unit: Float
