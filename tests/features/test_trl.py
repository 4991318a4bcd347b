"""TRL's DPO and GRPO learn under ZeRO."""

import math
from functools import cache
from pathlib import Path

import pytest

from tests.rigs.launch import launch

pytestmark = pytest.mark.slow

LAUNCHES = {"xpu": ["dpo_zero3", "dpo_lora_zero2", "grpo_zero3"], "host": ["grpo_zero2"]}


@cache
def run(device):
    job = Path(__file__).parent / "jobs" / "trl_trainers.py"
    # Accelerate on host ranks joins the group as it loads, which must come after the fork.
    env = {"FORK_PRELOAD": "trl.trainer.dpo_trainer" if device == "xpu" else "datasets"}
    return launch(job, *LAUNCHES[device], device=device, env=env, check=False)


def log_of(device, name):
    result = run(device).scenario(name)[0]
    assert (result["stage"], result["ranks"]) == (int(name[-1]), 2)
    assert any("adam" in kernel for kernel in result["kernels"])
    return result["log"]


@pytest.mark.parametrize("name", ["dpo_zero3", "dpo_lora_zero2"])
def test_dpo_starts_level_with_its_reference_and_learns_the_preference(name):
    first, *_, last = log_of("xpu", name)
    assert first["loss"] == pytest.approx(math.log(2), abs=0.02)
    assert last["loss"] < 0.55
    assert last["rewards/accuracies"] == 1


@pytest.mark.parametrize(("device", "name"), [("xpu", "grpo_zero3"), ("host", "grpo_zero2")])
def test_grpo_learns_to_generate_what_is_rewarded(device, name):
    rewards = [entry["reward"] for entry in log_of(device, name)]
    assert rewards[0] < 0.25
    assert max(rewards[-3:]) > 0.4
