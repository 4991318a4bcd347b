"""The argument of quantize.cpp."""

from typing import NamedTuple

from ds_xpu.csrc.fields import Address, UInt32
from ds_xpu.csrc.kernels.divisor import Divisor
from ds_xpu.csrc.kernels.groups import Encoded


class Arguments(NamedTuple):
    out: Encoded
    input: Address
    groups_per_slice: Divisor
    nodes: Divisor
    devices_per_node: Divisor
    slices: UInt32
