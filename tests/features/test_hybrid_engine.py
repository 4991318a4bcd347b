"""The hybrid engine and its rollout give the plain model's greedy tokens, as training goes on."""

import json
from pathlib import Path

import pytest

from tests.rigs.launch import launch

pytestmark = pytest.mark.slow

CASES = {
    f"{kind}, ZeRO-{stage}": {"kind": kind, "stage": stage}
    for kind in ("qwen2", "llama", "opt", "gpt2")
    for stage in (2, 3)
} | {
    "continuous batching": {"kind": "qwen2", "stage": 2, "slots": 1},
    "bf16": {"kind": "opt", "stage": 3, "bf16": True},
    "unpinned": {"kind": "llama", "stage": 3, "pin_parameters": False},
    "split": {"kind": "llama", "stage": 3, "inference_tp_size": 2, "release_inference_cache": True},
}


@pytest.fixture(scope="module")
def run():
    job = Path(__file__).parent / "jobs" / "hybrid_engine.py"
    env = {"FORK_PRELOAD": "transformers.models.llama.modeling_llama"}
    return launch(job, json.dumps(CASES), device="xpu", env=env, check=False)


@pytest.mark.parametrize("name", CASES)
def test_the_tokens_are_the_plain_models_before_and_after_a_step(run, name):
    for rank, result in enumerate(run.scenario(name)):
        before, after = result["rounds"]
        assert before["plain"] != after["plain"]
        for tokens in before, after:
            assert tokens["rollout"] == tokens["plain"]
            assert tokens["engine"] == [row[: len(row) - rank] for row in tokens["plain"]]


@pytest.mark.parametrize("kind", ["qwen2", "llama", "opt", "gpt2"])
def test_the_log_says_that_the_models_own_generate_is_used(run, kind):
    warnings = run.scenario(f"{kind}, ZeRO-2")[0]["warnings"]
    if kind != "qwen2":
        assert sum("model's own generate()" in warning for warning in warnings) == 1
    else:
        assert "Qwen2ForCausalLM. Hybrid Engine inference acceleration is unavailable" in run.output


def test_pinned_parameters_are_gathered_once_and_then_released(run):
    for tokens in run.scenario("llama, ZeRO-3")[0]["rounds"]:
        assert tokens["gathered"] == 0
        assert not any(tokens["whole"])
    assert all(tokens["gathered"] for tokens in run.scenario("unpinned")[0]["rounds"])
