"""Starts DeepSpeed, and reports which of Intel's older packages it loaded."""

import sys

import deepspeed
import torch

from ds_xpu.launch.legacy import BINDINGS, IPEX
from tests.rigs.worker import report

deepspeed.init_distributed()
total = torch.ones(1, device=deepspeed.get_accelerator().current_device_name())
deepspeed.comm.all_reduce(total)
report(
    {
        "backend": torch.distributed.get_backend(),
        "sum": total.item(),
        "loaded": [
            name for name, module in sys.modules.items() if module and name in (IPEX, BINDINGS)
        ],
    }
)
