"""The argument of square_sums.cpp."""

from typing import NamedTuple

from ds_xpu.csrc.fields import Address, Float, Int32
from ds_xpu.csrc.kernels.table import Table

# Values are summed magnified by this, as they are, and shrunk by it. One of the three sums has
# neither overflowed nor underflowed, whatever the floats, and Arc A-series has no doubles.
MAGNIFICATION: Float = 2.0**86


class Row(NamedTuple):
    values: Address


class Arguments(NamedTuple):
    table: Table
    lone: Row
    chunk_sums: Address  # three floats for each chunk
    total: Address
    chunks: Int32
