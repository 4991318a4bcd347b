"""Reports this rank's CPUs. A sysfs tree in argv stands in for the machine's GPUs."""

import os
import sys
import threading
from pathlib import Path

import deepspeed
import torch

from ds_xpu.hardware import pci
from ds_xpu.launch import binding
from tests.rigs.worker import report

if sys.argv[1:]:
    binding.reachable_gpus = lambda: pci.intel_gpus(Path(sys.argv[1]))
earlier_thread = threading.Thread(target=threading.Event().wait, daemon=True)
earlier_thread.start()
deepspeed.init_distributed()
deepspeed.init_distributed()
report(
    {
        "cpus": sorted(os.sched_getaffinity(0)),
        "earlier_thread": sorted(os.sched_getaffinity(earlier_thread.native_id)),
        "threads": torch.get_num_threads(),
        "oneccl_cpus": os.environ.get("CCL_WORKER_AFFINITY"),
    }
)
