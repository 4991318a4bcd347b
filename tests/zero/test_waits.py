"""The check of the streams finds no race in ds_xpu/zero, and finds one when any wait is removed."""

from pathlib import Path

import pytest

from tests.rigs.launch import launch
from tests.zero.waits import waits

pytestmark = pytest.mark.slow

JOB = Path(__file__).parent / "jobs/waits.py"
# With more ranks, the collective that ends a backward pass happens to order the same.
FOR_ONE_RANK = "wrappers/stage3_blocks.py"


@pytest.fixture(scope="module")
def runs():
    others = [place for place in waits() if FOR_ONE_RANK not in place]
    alone = launch(JOB, FOR_ONE_RANK, device="simulated", ranks=1, check=False)
    return alone, launch(JOB, *others, device="simulated", check=False)


def test_there_is_no_race(runs):
    assert [run.scenario("all") for run in runs] == [[[]], [[], []]]


@pytest.mark.parametrize("place", list(waits()))
def test_without_this_wait_there_is_one(runs, place):
    race = runs[FOR_ONE_RANK not in place].scenario(place)[0]
    assert race and race.startswith("No wait orders")
