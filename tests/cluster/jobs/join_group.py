"""A rank that names no device and sets no variable. It also runs the oneCCL program in argv."""

import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from tests.rigs.worker import RESULTS_VARIABLE, report

result = {}
if "--deepspeed" in sys.argv:
    import deepspeed

    make_group = dist.init_process_group

    def watched(*args, **kwargs):
        result["device_before_group"] = torch._C._xpu_getDevice()  # does not start the runtime
        make_group(*args, **kwargs)

    dist.init_process_group = watched
    deepspeed.init_distributed()
    result["device_count"] = deepspeed.get_accelerator().device_count()
else:
    dist.init_process_group("xccl")

total = torch.tensor([dist.get_rank() + 1], device="xpu")
dist.all_reduce(total)
oneccl = subprocess.run(
    [sys.argv[-1], Path(os.environ[RESULTS_VARIABLE], "oneccl")],
    env=os.environ | {"CCL_LOG_LEVEL": "info", "CCL_YIELD": "sched_yield"},
    stdout=subprocess.PIPE,
    stderr=subprocess.STDOUT,
    text=True,
    timeout=120,
)
result |= {
    "backend": dist.get_backend(),
    "sum": total.item(),
    "card": torch.xpu.get_device_properties(total.device).uuid.int,
    "oneccl": oneccl.stdout,
    "host": os.uname().nodename,
    "imported_deepspeed": "deepspeed" in sys.modules,
}
report(result)
dist.destroy_process_group()
