"""What cannot be had fails before training starts, with a remedy and no compiler output."""

import pytest

from tests.rigs.launch import launch
from tests.training.example_runs import JOBS

REMEDIES = {
    "no libaio": "Install libaio-dev",
    "no compiler": "absent-g++ is not on PATH. Install g++",
    "GPUDirect Storage": "GDS currently only supported for CUDA",
    "transformer kernels": "use torch.nn.TransformerEncoderLayer",
    "FP8 weights": "use bf16 weights",
}


@pytest.fixture(scope="module")
def run():
    return launch(JOBS / "missing_ops.py", device="xpu", ranks=1)


@pytest.mark.parametrize("attempt", REMEDIES)
def test_the_error_is_one_line_with_the_remedy(run, attempt):
    (error,) = run.scenario(attempt)
    assert REMEDIES[attempt] in error
    assert "\n" not in error
