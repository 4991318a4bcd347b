from pathlib import Path

import pytest

from tests.rigs.launch import launch


@pytest.fixture(scope="module")
def run():
    job = Path(__file__).parent / "jobs/transformers_on_xpu.py"
    return launch(job, device="simulated", launcher="python", devices=1, check=False)


def test_trainer_resumes_the_last_whole_checkpoint_with_the_same_dropout(run):
    (result,) = run.scenario("resume")
    assert result["resumed"] == result["unbroken"] and len(set(result["unbroken"])) == 4


def test_a_model_trains_without_the_hubs_kernels(run):
    (result,) = run.scenario("resume")
    assert sum("the Hub's kernels cannot be had" in line for line in result["lines"]) == 1


def test_only_a_card_without_a_cap_gets_the_whole_model_in_one_allocation(run):
    ((on_max, on_a770),) = run.scenario("warmup")
    assert on_a770 < 0.1 and on_max > 0.9


def test_a_triton_that_cannot_launch_is_left_alone(run):
    (result,) = run.scenario("triton")
    assert result["loss"] > 0 and not result["bitsandbytes uses it"]
    assert any("Triton cannot launch a kernel" in line for line in result["lines"])
