"""What scripts do to an engine, beyond what the property test draws."""

from pathlib import Path

import pytest

from tests.rigs.launch import launch

each_stage = pytest.mark.parametrize("stage", [1, 2, 3])


@pytest.fixture(scope="module")
def run():
    return launch(Path(__file__).parent / "jobs/scripts.py", device="xpu", check=False)


@each_stage
def test_a_weight_that_would_never_train_is_refused_by_name(run, stage):
    for error in run.scenario(f"unfrozen {stage}"):
        assert error.startswith("0.weight was frozen when deepspeed.initialize ran")


@each_stage
def test_the_earlier_of_two_engines_refuses_and_leaves_the_later_alone(run, stage):
    for found in run.scenario(f"retired {stage}"):
        assert "A later deepspeed.initialize" in found["refusal"] and found["error"] < 1e-4


def test_an_optimizer_cannot_serve_two_engines(run):
    assert all("Make a new optimizer" in each for each in run.scenario("optimizer_used_twice"))


def test_engines_without_an_optimizer_share_the_model_with_one_that_trains(run):
    ranks = run.scenario("engines_without_an_optimizer")
    assert all(found["error"] < 1e-4 and found["losses"] == 1 for found in ranks)
    assert "this engine has no optimizer" in ranks[0]["log"][0]


@each_stage
def test_a_backward_pass_that_the_engine_never_saw_trains(run, stage):
    assert all(error < 1e-4 for error in run.scenario(f"backward_without_the_engine {stage}"))


def test_a_saved_tensor_that_was_changed_in_place_still_raises(run):
    assert all("inplace operation" in error for error in run.scenario("changed_in_place"))


def test_one_ranks_state_loads_into_any_job_of_ours_and_stock_refuses_it(run):
    for found in run.scenario("state_dict_elsewhere"):
        assert found["error"] < 1e-4 and "ds_version" in found["refusal"]


@each_stage
def test_a_universal_checkpoint_has_the_frozen_weights_and_needs_no_op(run, stage):
    assert run.scenario(f"universal {stage}") == [{"same": True, "builds": 0}] * 2


def test_torch_func_still_compiles_whole(run):
    assert run.scenario("compiled_transform") == [[1, 1, 1]] * 2
