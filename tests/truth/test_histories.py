"""Whatever the model, the config and the history, training equals plain torch's."""

from pathlib import Path

import pytest

from tests.rigs.launch import launch, usable_ranks

JOB = Path(__file__).parent / "jobs/histories.py"
QUICK = [("xpu", 2, 50), ("host", 3, 25), ("host", 1, 25)]
LONG = [pytest.param("host", ranks, 250, marks=pytest.mark.slow) for ranks in (1, 2, 3, 4)]


@pytest.mark.timeout(3000)
@pytest.mark.parametrize(("device", "ranks", "examples"), QUICK + LONG)
def test_training_equals_plain_torch(device, ranks, examples):
    ranks = usable_ranks(device, ranks)
    run = launch(JOB, examples, ranks, device=device, ranks=ranks, check=False, timeout=2900)
    assert run.scenario("histories") == [examples] * ranks
