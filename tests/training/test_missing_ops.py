"""What cannot be had fails before training starts, with a remedy and no compiler output."""

import io

import pytest

from ds_xpu.report.explain import explain
from tests.report.computer import rows_of
from tests.rigs.launch import launch
from tests.training.example_runs import JOBS

pytestmark = pytest.mark.slow  # on the way, DeepSpeed builds a host op

REMEDIES = {
    "no libaio": "Install libaio-dev",
    "no compiler": "absent-g++ is not on PATH. Install g++",
    "GPUDirect Storage": "GDS currently only supported for CUDA",
}


@pytest.fixture(scope="module")
def run():
    return launch(JOBS / "missing_ops.py", device="xpu", ranks=1)


@pytest.mark.parametrize("attempt", REMEDIES)
def test_the_error_is_one_line_with_the_remedy(run, attempt):
    (error,) = run.scenario(attempt)
    assert REMEDIES[attempt] in error
    assert "\n" not in error


def test_explain_knows_deepcompile_which_never_asks_the_accelerator(run):
    (log,) = run.scenario("DeepCompile")
    matches = rows_of(explain(io.BytesIO(log.encode())), "matches")
    assert [match["id"] for match in matches] == ["log.deepcompile"]
