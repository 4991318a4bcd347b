"""The argument of dequantize.cpp."""

from typing import NamedTuple

from ds_xpu.csrc.fields import Address
from ds_xpu.csrc.kernels.groups import Groups


class Arguments(NamedTuple):
    groups: Groups
    codes: Address
    output: Address
    params: Address
    minimums: Address  # of the unsigned format alone
