"""Prepares a number for csrc/kernels/divisor.hpp to divide by."""

from ds_xpu.csrc.kernels.divisor import Divisor, LongDivisor

DIVIDEND_LIMIT = 2**31


def divisor(value: int) -> Divisor:
    shift = 31 + (value - 1).bit_length()
    return Divisor(value=value, multiplier=-(-(1 << shift) // value), shift=shift)


def long_divisor(value: int) -> LongDivisor:
    return LongDivisor(value=value, reciprocal=(2**64 - 1) // value)
