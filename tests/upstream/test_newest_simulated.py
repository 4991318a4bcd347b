"""Reruns tests of the simulated device on the newest torch, which has a Python of its own."""

import subprocess
from importlib import metadata

import pytest

from tests.rigs.tools import REPO, TOOLS, require_path

FILES = [
    *("attention/test_calls.py", "training/test_simulated_device.py", "truth/test_scripts.py"),
    *("zero/test_frozen.py", "zero/test_offload.py", "zero/test_fused_step.py"),
    *("cuda_scripts/test_cuda_scripts.py", "upstream/test_tensor_guards.py"),
]


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_simulated_device_passes_on_the_newest_torch():
    venv = require_path(TOOLS / "torch-newest-cpu/venv", ".ci/install-newest-cpu-torch.sh")

    def python(*words):
        done = subprocess.run(
            [venv / "bin/python", *words], cwd=REPO, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
        return done.stdout

    newest = python("-c", "import torch; print(torch.__version__)").strip()
    assert not metadata.version("torch").startswith(newest)
    summary = python("-m", "pytest", "-q", "-p", "no:cacheprovider", *(f"tests/{f}" for f in FILES))
    assert "skipped" not in summary.splitlines()[-1]
