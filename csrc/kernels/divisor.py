"""A number to divide by, as divisor.hpp takes it."""

from typing import NamedTuple

from ds_xpu.csrc.fields import UInt32, UInt64


class Divisor(NamedTuple):
    """Divides numbers below 2^31 by a multiplication, as GPUs have no integer divider."""

    value: UInt32
    multiplier: UInt32
    shift: UInt32


class LongDivisor(NamedTuple):
    """The same for numbers of any size, at several times the cost."""

    value: UInt64
    reciprocal: UInt64  # of the value, in units of 2^-64
