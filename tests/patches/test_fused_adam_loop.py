"""FusedAdam's shorter step gives exactly what DeepSpeed's own loop does."""

from pathlib import Path

import pytest

from tests.rigs.launch import launch

STEPS_ON_THE_STOCK_LOOP = {
    "fp32": [0],
    "a dtype for each group": [0],
    "L2 decay": [0],
    "frozen": [0],
    "sometimes unused": [0],
    "unfrozen": [0, 3],
    "an idle group": [0, 2],
    "mixed dtypes": [0, 1, 2, 3, 4],
}


@pytest.fixture(scope="module", params=["host", pytest.param("xpu", marks=pytest.mark.slow)])
def run(request):
    job = Path(__file__).parent / "jobs" / "fused_adam_loop.py"
    return launch(job, device=request.param, ranks=1, launcher="torchrun")


@pytest.mark.parametrize(("name", "steps"), STEPS_ON_THE_STOCK_LOOP.items())
def test_only_an_unusual_step_takes_the_stock_loop(run, name, steps):
    assert run.scenario(name) == [steps]


def test_a_graph_outlives_the_step_and_a_closure_is_called(run):
    assert run.scenario("backward after step") == ["the closure's loss"]
