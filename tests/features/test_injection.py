"""init_inference with kernel injection gives the plain model's logits and tokens."""

import json
import os
from functools import cache
from pathlib import Path

import pytest

from tests.rigs.launch import environment, launch
from tests.rigs.tools import TOOLS, require_path

pytestmark = pytest.mark.slow

SPLIT = {"tensor_parallel": {"tp_size": 2}}
EAGER = {"attn_implementation": "eager"}
TOLERANCES = {"float32": 2e-5, "float16": 1e-2, "bfloat16": 8e-2}
# Transformers' major version, the case, and what the warning must name if it cannot be injected.
CASES = {
    "4 GPT-2": ({"kind": "gpt2"}, None),
    "4 GPT-2, eager, narrow": ({"kind": "gpt2", "settings": EAGER | {"n_inner": 48}}, None),
    "4 GPT-2, fp16": ({"kind": "gpt2", "dtype": "float16"}, None),
    "4 GPT-2, split": ({"kind": "gpt2"} | SPLIT, None),
    "4 Llama, grouped queries": ({"kind": "llama", "settings": {"rope_theta": 50.0}}, None),
    "4 Llama, bf16": ({"kind": "llama", "dtype": "bfloat16"}, None),
    "4 Llama, split": ({"kind": "llama", "settings": {"num_key_value_heads": 4}} | SPLIT, None),
    "4 Llama, grouped and split": ({"kind": "llama"} | SPLIT, "grouped-query"),
    "4 Llama with biases": ({"kind": "llama", "settings": {"mlp_bias": True}}, "mlp_bias=True"),
    "4 Llama, wide heads": ({"kind": "llama", "settings": {"head_dim": 16}}, "head_dim=16"),
    "4 OPT": ({"kind": "opt"}, None),
    "4 OPT-350m": ({"kind": "opt", "settings": {"do_layer_norm_before": False}}, "do_layer_norm"),
    "4 BERT": ({"kind": "bert"}, None),
    "4 RoBERTa": ({"kind": "roberta"}, None),
    "4 GPT-Neo": ({"kind": "gpt_neo"}, None),
    "4 GPT-J": ({"kind": "gptj"}, "GPTJBlock of Transformers 4"),
    "5 GPT-2": ({"kind": "gpt2"}, "GPT2Block of Transformers 5"),
    "5 Llama, split": ({"kind": "llama"} | SPLIT, "LlamaDecoderLayer of Transformers 5"),
    "5 OPT": ({"kind": "opt"}, "OPTDecoderLayer of Transformers 5"),
    "5 BERT": ({"kind": "bert"}, "BertLayer of Transformers 5"),
    "5 GPT-Neo": ({"kind": "gpt_neo"}, None),
}
WITH_CHECKPOINT = {"kind": "llama", "checkpoint": {"type": "ds_model", "checkpoints": []}}


@cache
def run(major):
    cases = {name: case for name, (case, _) in CASES.items() if name[0] == major}
    env = {"FORK_PRELOAD": "transformers.models.llama.modeling_llama"}
    if major == "4":
        folder = require_path(TOOLS / "transformers-4", ".ci/install-transformers-4.sh")
        env["PYTHONPATH"] = f"{folder}{os.pathsep}{environment('xpu')['PYTHONPATH']}"
    else:
        cases["checkpoint"] = WITH_CHECKPOINT
    job = Path(__file__).parent / "jobs" / "injection.py"
    return launch(job, json.dumps(cases), device="xpu", env=env, check=False)


@pytest.mark.parametrize("name", CASES)
def test_the_engine_gives_what_the_plain_model_gives(name):
    case, obstacle = CASES[name]
    dtype = case.get("dtype", "float32")
    for result in run(name[0]).scenario(name):
        assert result["error"] < TOLERANCES[dtype]
        if dtype == "float32":
            assert all(ours == plain for ours, plain in result["tokens"])
        if "tensor_parallel" in case:
            assert result["share"] < 0.85
        if obstacle:
            (warning,) = result["warnings"]
            assert "without kernel injection" in warning and obstacle in warning
            assert not result["injected"]
        else:
            assert result["injected"] == "ds_xpu.op_builder.transformer_inference"
            assert not result["warnings"]


def test_a_checkpoint_that_only_injection_would_load_is_not_skipped():
    assert "from_pretrained" in run("5").scenario("checkpoint")[0]["refusal"]
