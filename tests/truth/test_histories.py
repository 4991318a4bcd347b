"""Whatever the model, the config and the history, training equals plain torch's."""

import os
from datetime import date
from pathlib import Path

import pytest

from tests.rigs.launch import launch, usable_ranks

JOB = Path(__file__).parent / "jobs/histories.py"


def check(device, ranks, examples, seed):
    print(f"The seed is {seed}. DS_XPU_TEST_SEED={seed} repeats a long run.")
    ranks = usable_ranks(device, ranks)
    run = launch(JOB, examples, seed, device=device, ranks=ranks, check=False, timeout=2900)
    assert run.scenario("histories") == [examples] * ranks


@pytest.mark.parametrize(
    ("device", "ranks", "examples"),
    [("xpu", 2, 50), ("xpu", 1, 25), pytest.param("host", 3, 25, marks=pytest.mark.slow)],
)
def test_training_equals_plain_torch(device, ranks, examples):
    check(device, ranks, examples, seed=ranks)


@pytest.mark.slow
@pytest.mark.timeout(3000)
@pytest.mark.parametrize(("device", "ranks"), [("xpu", 1), ("xpu", 2), ("host", 3), ("host", 4)])
def test_so_it_does_on_other_examples_each_day(device, ranks, record_property):
    seed = int(os.environ.get("DS_XPU_TEST_SEED") or f"{date.today():%Y%m%d}{ranks}")
    record_property("seed", seed)
    check(device, ranks, 250, seed)
