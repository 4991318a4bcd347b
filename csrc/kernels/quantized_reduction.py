"""The argument of quantized_reduction.cpp."""

from typing import NamedTuple

from ds_xpu.csrc.fields import Address, Int32
from ds_xpu.csrc.kernels.divisor import Divisor, LongDivisor
from ds_xpu.csrc.kernels.groups import Encoded


class Arguments(NamedTuple):
    out: Encoded
    codes: Address
    params: Address
    in_group_size: LongDivisor
    strips_per_in_group: Divisor  # for the striped kernels alone
    pieces: Int32
    in_groups_per_piece: Int32
