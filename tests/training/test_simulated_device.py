"""Tests on the simulated device mean something only if it refuses what a GPU refuses."""

from pathlib import Path

import pytest

from tests.rigs.launch import launch


@pytest.fixture(scope="module")
def run():
    job = Path(__file__).parent / "jobs/simulated_device.py"
    mask = {"ZE_AFFINITY_MASK": "3,1,9"}
    return launch(job, device="simulated", devices=4, memory=1 << 26, env=mask)


def test_the_mask_picks_cards_in_the_drivers_order(run):
    assert run.scenario("card") == [[2, 1], [2, 3]]


def test_gradients_match_the_cpus(run):
    assert run.scenario("gradients") == [["xpu", pytest.approx(0, abs=1e-5)]] * 2


def test_memory_is_counted_and_given_back(run):
    assert run.scenario("memory") == [[4096, 0]] * 2


def test_collectives_work_on_xpu_tensors(run):
    assert run.scenario("all_reduce") == [[3, 3]] * 2


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        ("mixed devices", "same device"),
        ("too much memory", "out of memory"),
        ("cpu collective", "device type cpu"),
        ("fp64", "fp64 is not supported"),
    ],
)
def test_misuse_raises(run, misuse, message):
    assert message in run.scenario("misuse")[0][misuse]
