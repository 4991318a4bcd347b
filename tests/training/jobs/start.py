"""What every job does first."""

import deepspeed
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator
from deepspeed.ops import __compatible_ops__


def start_distributed():
    # Stock DeepSpeed would compile this op, which only inference uses.
    __compatible_ops__["deepspeed_shm_comm"] = False
    # It would also refuse fp16 on a CPU that merely computes it slowly.
    CPU_Accelerator.is_fp16_supported = lambda self: True
    deepspeed.init_distributed()
