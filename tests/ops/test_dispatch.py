import os
import subprocess
import sys

import pytest

from tests.rigs.launch import environment, real_xpus
from tests.rigs.ops import DEVICE
from tests.rigs.tools import REPO

TRAIN = """
import torch
from deepspeed.ops.adam import FusedAdam
from ds_xpu import ops
weight = torch.nn.Parameter(torch.ones(4))
optimizer = FusedAdam([weight], lr=0.1)
for _ in range(3):
    weight.grad = torch.ones(4)
    optimizer.step()
ops.quantize(weight.data, groups=1)
print(f"trained to {weight[0]:.3f}", flush=True)
import os
os.environ["DS_XPU_REQUIRE_KERNELS"] = "1"
optimizer.step()
"""


def test_with_no_compiler_it_trains_with_one_warning_or_else_refuses(tmp_path):
    broken = {"DS_XPU_CACHE": str(tmp_path), "CXX": "no-g++", "DS_XPU_REQUIRE_KERNELS": "0"}
    variables = environment("host") | broken
    finished = subprocess.run(
        [sys.executable, "-c", TRAIN], env=variables, capture_output=True, text=True
    )
    assert "trained to 0.700" in finished.stdout
    assert finished.stderr.count("torch ops in place of its SYCL kernels, because no-g++ is") == 1
    assert "KernelError: DS_XPU_REQUIRE_KERNELS is set, but no-g++" in finished.stderr


def test_the_op_tests_pass_on_the_other_layout():
    """This process has the CPU layout or a real GPU, so a child takes the one that is left."""
    if "DS_XPU_TEST_DEVICE" in os.environ:
        pytest.skip(f"this run is for {DEVICE} alone")
    device, kind = ("cpu", "host") if real_xpus() else ("xpu", "simulated")
    command = [sys.executable, "-m", "pytest", "tests/ops", "-q", "--ignore", __file__]
    variables = environment(kind) | {"DS_XPU_TEST_DEVICE": device}
    finished = subprocess.run(command, env=variables, cwd=REPO, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout[-6000:]
