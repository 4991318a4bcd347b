"""Ranks that differ, saves that die, and other faults that need a scenario of their own."""

from pathlib import Path

import pytest

from tests.rigs.launch import launch


@pytest.fixture(scope="module")
def run():
    return launch(Path(__file__).parent / "jobs/faults.py", device="xpu", check=False)


@pytest.mark.parametrize("step", ["fused", "stock"])
@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize("kind", ["order", "branch"])
def test_ranks_on_different_paths_train_rightly_or_stop_in_time(run, kind, stage, step):
    for result in run.scenario(f"{kind}, ZeRO-{stage}, {step}"):
        if stage and step == "stock" and "refusal" in result:
            assert "The ranks used different parameters" in result["refusal"]
            assert not result["changed"]
        else:
            assert result["error"] < 1e-4


def test_zero_refuses_groups_that_the_ranks_order_differently(run):
    assert all("different orders" in error for error in run.scenario("groups in another order"))


@pytest.mark.parametrize(
    "wrapper", ["ZeRO-2", "BF16_Optimizer", "FP16_Optimizer", "FP16_UnfusedOptimizer"]
)
def test_a_skipped_bf16_step_is_logged_once(run, wrapper):
    (line,), others = run.scenario(f"skip, {wrapper}")
    assert "OVERFLOW! Skipping step" in line and not others


@pytest.mark.parametrize("case", ["sometimes", "mixed types", "stock's state"])
def test_fused_adam_counts_each_parameters_steps(run, case):
    ours, torchs = run.scenario(case)[0]
    assert ours == pytest.approx(torchs, rel=0.01 if case == "mixed types" else 1e-5)


def test_load_universal_resumes_the_newest_checkpoint(run):
    assert run.scenario("load_universal") == [[1, 2, 3]] * 2


@pytest.mark.parametrize(("when", "step"), [("writing", 1), ("moving", 2)])
def test_a_save_that_dies_over_a_checkpoint_leaves_the_old_or_the_new(run, when, step):
    assert run.scenario(f"dies in {when}") == [{"step": step, "whole": True}] * 2


@pytest.mark.parametrize("stage", range(4))
def test_a_rank_may_run_a_module_that_the_others_skip(run, stage):
    assert all(result["error"] < 1e-4 for result in run.scenario(f"extra, ZeRO-{stage}"))
