import json
import os
import subprocess
import sys

import pytest

from ds_xpu.runtime import spirv
from ds_xpu.runtime.programs import PROGRAMS, build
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
    assert finished.stderr.count("in use in place of the SYCL kernels, because no-g++ is") == 1
    assert "KernelError: DS_XPU_REQUIRE_KERNELS is set, but no-g++" in finished.stderr


@pytest.mark.slow
def test_the_op_tests_pass_on_the_other_layout(tmp_path):
    """This process has the CPU layout or a real GPU, so a child takes the one that is left."""
    if "DS_XPU_TEST_DEVICE" in os.environ:
        pytest.skip(f"this run is for {DEVICE} alone")
    device, kind = ("cpu", "host") if real_xpus() else ("xpu", "simulated")
    record = tmp_path / "launched.json"
    command = [sys.executable, "-m", "tests.ops.jobs.run_op_tests", record]
    variables = environment(kind) | {"DS_XPU_TEST_DEVICE": device}
    finished = subprocess.run(command, env=variables, cwd=REPO, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout[-6000:]

    ran = json.loads(record.read_text())
    assert ran["cpu_layout"] == (device == "cpu")
    programs = [program for program in PROGRAMS if program.cpu_layout == ran["cpu_layout"]]
    every_kernel = {name for program in programs for name in spirv.entry_points(build(program))}
    assert set(ran["kernels"]) == every_kernel
