"""DeepSpeed's other ways to train follow plain torch's loss, on two ranks."""

from pathlib import Path

import pytest

from tests.rigs.launch import launch

pytestmark = pytest.mark.slow

TOLERANCES = {
    "auto_tp": 1e-3,
    "auto_ep": 1e-3,
    "ulysses": 1e-3,
    "transformer_layer": 1e-3,
    "offload_states": 1e-3,
    "profiler_and_monitor": 1e-3,
    "autocast": 0.05,
}


@pytest.fixture(scope="module")
def run():
    env = {"FORK_PRELOAD": "transformers.models.llama.modeling_llama"}
    job = Path(__file__).parent / "jobs" / "training_modes.py"
    return launch(job, device="xpu", env=env, check=False)


@pytest.mark.parametrize("name", TOLERANCES)
def test_the_loss_is_plain_torchs(run, name):
    for result in run.scenario(name):
        assert result["in_use"]
        assert result["plain"][-1] < 0.8 * result["plain"][0]
        assert result["losses"] == pytest.approx(result["plain"], abs=TOLERANCES[name])


def test_zenflow_whose_updates_are_partly_late_gains_most_of_what_plain_torch_gains(run):
    for result in run.scenario("zenflow"):
        losses, plain = result["losses"], result["plain"]
        assert result["in_use"]
        assert losses[0] == pytest.approx(plain[0], rel=0.03)
        assert losses[0] - losses[-1] > 0.5 * (plain[0] - plain[-1])
