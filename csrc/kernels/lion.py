"""The argument of lion.cpp."""

from typing import NamedTuple

from ds_xpu.csrc.fields import Address
from ds_xpu.csrc.kernels.lion_update import LionFactors
from ds_xpu.csrc.kernels.table import Table


class Row(NamedTuple):
    param: Address
    grad: Address
    exp_avg: Address


class Arguments(NamedTuple):
    table: Table
    lone: Row
    factors: LionFactors
