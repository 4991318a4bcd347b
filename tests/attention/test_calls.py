"""Our attention serves what torch's math path serves, on cards with and without a flash kernel."""

from pathlib import Path

import pytest

from tests.rigs.launch import launch

JOB = Path(__file__).parent / "jobs/calls.py"
ON_BOTH = ["drawn_calls", "each_call_takes_its_route"]
ON_MAX = [
    *ON_BOTH,
    *("torchs_own_samples", "error_beside_flash", "a_mask_is_examined_once_until_it_changes"),
    *("memory_grows_with_the_tokens", "dropout", "checkpoints", "autocast", "compiled"),
    *("what_only_torch_serves", "under_a_dispatch_mode", "transformers_packing"),
]


@pytest.fixture(scope="module")
def on_max():
    return launch(JOB, *ON_MAX, device="simulated", ranks=1, check=False)


@pytest.fixture(scope="module")
def on_a770():
    return launch(JOB, *ON_BOTH, device="simulated", ranks=1, check=False, fp64=False)


@pytest.mark.parametrize("name", ON_MAX)
def test_with_a_flash_kernel(on_max, name):
    assert on_max.scenario(name) == [None]


@pytest.mark.parametrize("name", ON_BOTH)
def test_with_none(on_a770, name):
    assert on_a770.scenario(name) == [None]


def test_a_variable_leaves_it_all_to_torch():
    options = {"device": "simulated", "ranks": 1, "check": False, "env": {"DS_XPU_ATTENTION": "0"}}
    (found,) = launch(JOB, "each_call_takes_its_route", **options).results
    assert "AssertionError: right" in found["each_call_takes_its_route"]["error"]
