"""The argument of partition_adam.cpp."""

from typing import NamedTuple

from ds_xpu.csrc.fields import Address, UInt64
from ds_xpu.csrc.kernels.adam_update import AdamFactors
from ds_xpu.csrc.kernels.partition import Flat


class State(NamedTuple):
    param: Address
    exp_avg: Address
    exp_avg_sq: Address
    seed: UInt64


class Arguments(NamedTuple):
    flat: Flat
    state: State
    factors: AdamFactors
