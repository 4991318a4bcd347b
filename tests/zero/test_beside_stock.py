"""Our wrappers end at the masters of DeepSpeed with DS_XPU_DISABLE=1."""

from pathlib import Path

import pytest

from tests.rigs.launch import launch
from tests.zero import cases


@pytest.fixture(scope="module")
def runs():
    job = Path(__file__).parent / "jobs/beside_stock.py"
    return [launch(job, device=device, check=False) for device in ("host", "stock")]


@pytest.mark.parametrize("name", cases.BESIDE_STOCK)
def test_the_masters_agree(runs, name):
    ours, stock = (run.scenario(name)[0] for run in runs)
    assert (ours["wrapper"], stock["wrapper"]) == ("ds_xpu", "deepspeed")
    for found, wanted in zip(ours["masters"], stock["masters"], strict=True):
        assert found == pytest.approx(wanted, abs=1e-5)
