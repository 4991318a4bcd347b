"""Runs the op tests on DS_XPU_TEST_DEVICE, and records the layout and every kernel launched."""

import json
import sys
from pathlib import Path

import pytest
import torch

from ds_xpu.runtime import kernels
from tests.rigs.ops import DEVICE

# The fallback is the same torch code on every device.
options = ["-q", "-k", "not fallback", "--ignore", "tests/ops/test_dispatch.py"]
status = pytest.main(["tests/ops", *options])
geometry = kernels.geometry(torch.empty(0, device=DEVICE).device)
record = {"cpu_layout": geometry.cpu_layout, "kernels": list(kernels.launch_counts())}
Path(sys.argv[1]).write_text(json.dumps(record))
sys.exit(status)
