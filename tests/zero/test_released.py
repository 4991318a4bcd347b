"""Checkpoints that each release wrote, by jobs/released.py on two ranks. Never write them again."""

import json
from pathlib import Path

import pytest

from tests.rigs.launch import launch

HERE = Path(__file__).parent
# A step moves a weight by up to 0.01, and bf16 holds these weights to 0.00025. Lost moments or a
# lost step count would change most of them by several thousandths.
TOLERANCE = 5e-4


@pytest.mark.parametrize("release", ["0.1", "0.2", "0.3"])
def test_a_released_checkpoint_takes_the_step_that_its_release_took(release):
    folder = HERE / f"data/release-{release}"
    jobs = [path.name for path in folder.iterdir()]
    assert len(jobs) >= 2
    run = launch(HERE / "jobs/released.py", "resume", folder, *jobs, device="xpu")
    for job in jobs:
        recorded = json.loads((folder / job / "next_weights.json").read_text())
        assert run.scenario(job) == [pytest.approx(recorded, abs=TOLERANCE)] * 2, job
