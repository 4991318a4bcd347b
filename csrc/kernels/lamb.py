"""The argument of lamb.cpp."""

from typing import NamedTuple

from ds_xpu.csrc.fields import Address, Float, Int32
from ds_xpu.csrc.kernels.table import Table


class Row(NamedTuple):
    param: Address
    grad: Address
    exp_avg: Address
    exp_avg_sq: Address
    param_copy: Address  # receives the new parameter in the gradient's type, if given


class LambFactors(NamedTuple):
    beta1: Float
    one_minus_beta1: Float
    beta2: Float
    one_minus_beta2: Float
    eps_inside: Float
    eps_outside: Float
    decay: Float
    inverse_grad_scale: Float
    step_size: Float
    min_ratio: Float
    max_ratio: Float


class Arguments(NamedTuple):
    table: Table
    lone: Row
    chunk_squares: Address  # a Pair for each chunk: the sums of squares of parameter and update
    ratio: Address
    chunks: Int32
    factors: LambFactors
