"""The check of the streams finds no race in ds_xpu/zero, and finds one when any wait is removed."""

from pathlib import Path

import pytest

from tests.rigs.launch import launch
from tests.zero.waits import waits


@pytest.fixture(scope="module")
def run():
    return launch(Path(__file__).parent / "jobs/waits.py", device="simulated", check=False)


def test_there_is_no_race(run):
    assert run.scenario("all") == [[], []]


@pytest.mark.parametrize("place", list(waits()))
def test_without_this_wait_there_is_one(run, place):
    race, _ = run.scenario(place)
    assert race and race.startswith("No wait orders")
