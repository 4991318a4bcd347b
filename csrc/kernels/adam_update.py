"""The numbers of one Adam step, which the host works out in double precision."""

from typing import NamedTuple

from ds_xpu.csrc.fields import Float, UInt32


class AdamFactors(NamedTuple):
    beta1: Float
    one_minus_beta1: Float
    beta2: Float
    one_minus_beta2: Float
    step_size: Float  # lr over the first moment's bias correction
    inverse_root_c2: Float  # of the second moment's bias correction
    eps: Float
    l2_decay: Float
    lr_times_decay: Float
    step: UInt32  # varies the rounding noise
