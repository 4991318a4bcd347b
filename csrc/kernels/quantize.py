"""The argument of quantize.cpp."""

from typing import NamedTuple

from ds_xpu.csrc.fields import Address, UInt32
from ds_xpu.csrc.kernels.groups import Encoded


class Divisor(NamedTuple):
    """Divides numbers below 2^31 by a multiplication, as GPUs have no integer divider."""

    value: UInt32
    multiplier: UInt32
    shift: UInt32


class Arguments(NamedTuple):
    out: Encoded
    input: Address
    groups_per_slice: Divisor
    nodes: Divisor
    devices_per_node: Divisor
    slices: UInt32
