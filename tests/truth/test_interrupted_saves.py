"""SIGKILL or a full disk during a save loses nothing that was saved before."""

from pathlib import Path

import pytest

from tests.rigs.launch import launch

JOB = Path(__file__).parent / "jobs/interrupted.py"


@pytest.mark.slow
@pytest.mark.parametrize("script", ["train", "full", "lora"])
def test_the_same_command_ends_where_an_unbroken_run_does(script):
    run = launch(JOB, script, ranks=1, check=False)
    (unbroken,), (killed,) = run.scenario("unbroken"), run.scenario("killed")
    assert len(killed) >= 8
    # The example trains on for --steps, so once its save is whole, the next run goes further.
    assert all(each == unbroken or "global_step6" in str(each) for each in killed), killed
    assert run.scenario("full disk") == [unbroken]
