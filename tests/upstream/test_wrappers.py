"""DeepSpeed's wrappers have all that ds_xpu/zero/upstream.py says they have."""

from pathlib import Path

import pytest

from tests.rigs.launch import launch


@pytest.fixture(scope="module")
def run():
    return launch(Path(__file__).parent / "jobs/wrappers.py", ranks=1, check=False)


@pytest.mark.parametrize("wrapper", ["Stage0Flat", "Stage0PerTensor", "Bf16", "Stage12", "Stage3"])
def test_the_stock_wrapper_fits_its_protocol(run, wrapper):
    assert run.scenario(wrapper) == [[]]


def test_a_misfit_is_named(run):
    (found,) = run.scenario("misfit")
    assert [each.partition(":")[0] for each in found] == ["gone", "step"]
