"""Gives CPU-only torch devices whose type really is `xpu`, so tests take a GPU user's code path.

Device memory is host memory and torch's operators run their CPU kernels. SYCL kernels run in the
background, on a real queue of Intel's CPU device. Mixing devices raises, float64 can be made to
raise as on Arc A-series, and `xccl` is gloo that refuses CPU tensors. All streams share the one
queue, but `races.py` reports whatever separate ones would leave unordered.

This module does not import torch.
"""

import os
from pathlib import Path

from tests.rigs.simulated_xpu.machine import VARIABLE, Machine

_HERE = Path(__file__).resolve().parent


def environment(devices=2, *, fp64=True, memory=16 << 30):
    """Variables that put the devices into every Python process, at the moment it imports torch."""
    from tests.rigs.simulated_xpu.build import build_library

    machine = Machine(devices, fp64, memory, str(build_library()))
    paths = [_HERE / "site", _HERE.parents[2], os.environ.get("PYTHONPATH")]
    return {
        VARIABLE: machine.to_json(),
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
    }


def is_active():
    """Whether this process has the simulated devices."""
    return VARIABLE in os.environ
