"""Small models of several families, and their estimated and measured peaks."""

import json
from functools import cache
from pathlib import Path

import pytest

from ds_xpu.planner.memory import open_model
from tests.rigs.launch import launch

_WIDTHS = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 3}
MODELS = {
    "gpt2": {"n_embd": 96, "n_layer": 3, "n_head": 3, "n_positions": 256, "vocab_size": 1000},
    "qwen2": {**_WIDTHS, "num_attention_heads": 6, "num_key_value_heads": 2, "vocab_size": 1500},
    "bert": {**_WIDTHS, "num_attention_heads": 3, "vocab_size": 500, "pad_token_id": None},
}
_PRELOAD = [f"transformers.models.{family}.modeling_{family}" for family in MODELS]
opened = cache(open_model)


@pytest.fixture(autouse=True)
def as_in_a_probe(monkeypatch):
    """A probe has a host device, and so the patches. This process has neither."""
    monkeypatch.setattr("ds_xpu.zero.scope.every_job", True)


def save_model(folder, family, **changes):
    path = Path(folder, f"{family}.json")
    path.write_text(json.dumps({"model_type": family, **MODELS.get(family, {}), **changes}))
    return str(path)


def measure(cases, folder, ranks, **simulated):
    path = Path(folder, "cases.json")
    path.write_text(json.dumps(cases))
    script = Path(__file__).with_name("jobs") / "measure_peaks.py"
    # ZeRO's import of Muon takes two seconds to ready torch.compile, unless that is off.
    env = {"FORK_PRELOAD": ",".join(_PRELOAD), "TORCHDYNAMO_DISABLE": "1"}
    return launch(script, path, device="simulated", ranks=ranks, env=env, **simulated)


def worst_peak(run, name):
    return max(rank["peak"] for rank in run.scenario(name))
