"""What every job does first."""

import deepspeed
from deepspeed.ops import __compatible_ops__


def start_distributed():
    # Stock DeepSpeed would compile this op, which only inference uses.
    __compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed()
