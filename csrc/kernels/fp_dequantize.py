"""The argument of fp_dequantize.cpp."""

from typing import NamedTuple

from ds_xpu.csrc.fields import Address, Float, Int32, UInt32
from ds_xpu.csrc.kernels.groups import Groups

PACKS_AT_ONCE: Int32 = 2


class Arguments(NamedTuple):
    groups: Groups  # of the output
    rows: Address
    output: Address
    indexes: Address  # int32, or none to take every row
    rows_per_slice: UInt32
    packs: UInt32  # in the whole output, if items are to share them out; with 0, teams take rows
    row_multiplier: UInt32  # with the shift, divides by the packs in a row
    row_shift: UInt32
    exponent_bits: UInt32
    unit: Float
