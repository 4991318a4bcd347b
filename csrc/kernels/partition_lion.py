"""The argument of partition_lion.cpp."""

from typing import NamedTuple

from ds_xpu.csrc.fields import Address, UInt32, UInt64
from ds_xpu.csrc.kernels.lion_update import LionFactors
from ds_xpu.csrc.kernels.partition import Flat


class State(NamedTuple):
    param: Address
    exp_avg: Address
    seed: UInt64


class Arguments(NamedTuple):
    flat: Flat
    state: State
    factors: LionFactors
    step: UInt32  # varies the rounding noise
