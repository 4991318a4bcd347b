"""The argument of adam8bit.cpp."""

from typing import NamedTuple

from ds_xpu.csrc.fields import Address, UInt64
from ds_xpu.csrc.kernels.adam_update import AdamFactors
from ds_xpu.csrc.kernels.table import Table


class Row(NamedTuple):
    param: Address
    grad: Address
    moment_code: Address
    moment_scale: Address
    seed: UInt64


class Arguments(NamedTuple):
    table: Table
    lone: Row
    factors: AdamFactors
