"""The numbers of one Lion step, which the host works out in double precision."""

from typing import NamedTuple

from ds_xpu.csrc.fields import Float


class LionFactors(NamedTuple):
    beta1: Float
    one_minus_beta1: Float
    beta2: Float
    one_minus_beta2: Float
    lr: Float
    lr_times_decay: Float
