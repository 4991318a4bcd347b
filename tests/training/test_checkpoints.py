"""Checkpoints move between ds_xpu and stock DeepSpeed, between job sizes and between releases."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.rigs.launch import environment
from tests.training.example_runs import (
    SMALL_MODEL,
    arguments,
    launch_examples,
    losses,
    shipped_config,
    write_config,
)

STAGES = (2, 3)
HALF = 4
BATCH = 8
RELEASED = Path(__file__).parent / "data/release-0.1"

each_stage = pytest.mark.parametrize(
    "stage", [pytest.param(stage, marks=pytest.mark.slow) for stage in STAGES]
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds the configs. They are in fp32, so that any lost state shows in the loss."""
    folder = tmp_path_factory.mktemp("checkpoints")
    for stage in STAGES:
        config = shipped_config(f"zero{stage}") | {"train_batch_size": BATCH}
        config["scheduler"] = {"type": "WarmupLR", "params": {"warmup_num_steps": 12}}
        del config["bf16"], config["train_micro_batch_size_per_gpu"]
        write_config(folder / f"zero{stage}.json", config)
        universal = config | {"checkpoint": {"load_universal": True}}
        write_config(folder / f"universal{stage}.json", universal)
    return folder


def runs(name, checkpoint, steps=HALF, config="zero"):
    return {
        f"{name} {stage}": arguments(f"{config}{stage}.json", f"{checkpoint}{stage}", steps=steps)
        for stage in STAGES
    }


def run_tool(*command):
    subprocess.run([sys.executable, *command], env=environment("host"), check=True)


@pytest.fixture(scope="module")
def unbroken(folder):
    """Stock DeepSpeed's losses over the second half of a run. It also saves at half time."""
    plan = runs("unbroken", "unbroken", 2 * HALF) | runs("save", "stock")
    run = launch_examples(plan, device="stock", cwd=folder)
    assert run.scenario("save 3")[0]["kernels"] == {}
    return {
        stage: pytest.approx(losses(run, f"unbroken {stage}")[HALF:], abs=1e-4) for stage in STAGES
    }


@pytest.fixture(scope="module")
def universal(folder):
    launch_examples(runs("save", "four"), device="host", ranks=4, cwd=folder).scenario("save 3")
    for stage in STAGES:
        saved = folder / f"four{stage}/global_step{HALF}"
        run_tool(
            *("-m", "deepspeed.checkpoint.ds_to_universal", "--inject_missing_state"),
            *(f"--input_folder={saved}", f"--output_folder={saved}_universal"),
        )


@pytest.fixture(scope="module")
def ours(folder, unbroken, universal):
    plan = runs("save", "ours") | runs("resume stock", "stock")
    plan |= runs("resume universal", "four", config="universal")
    return launch_examples(plan, device="xpu", cwd=folder)


@pytest.fixture(scope="module")
def stock_after_ours(folder, ours):
    return launch_examples(runs("resume ours", "ours"), device="stock", cwd=folder)


@each_stage
def test_ds_xpu_resumes_what_stock_deepspeed_saved(ours, unbroken, stage):
    assert losses(ours, f"resume stock {stage}") == unbroken[stage]


@each_stage
def test_stock_deepspeed_resumes_what_ds_xpu_saved(stock_after_ours, unbroken, stage):
    assert losses(stock_after_ours, f"resume ours {stage}") == unbroken[stage]


@each_stage
def test_two_ranks_resume_the_universal_checkpoint_of_four(ours, unbroken, stage):
    assert losses(ours, f"resume universal {stage}") == unbroken[stage]


def test_the_checkpoint_of_an_earlier_release_resumes(tmp_path):
    shutil.copytree(RELEASED / "checkpoint", tmp_path / "released")
    released = arguments(
        RELEASED / "config.json", "released", steps=HALF, width=16, data=RELEASED / "text.txt"
    )
    run = launch_examples({"resume released": released}, device="xpu", cwd=tmp_path)
    recorded = json.loads((RELEASED / "next_losses.json").read_text())
    assert losses(run, "resume released") == pytest.approx(recorded, abs=1e-4)


@each_stage
def test_zero_to_fp32_gives_weights_for_plain_torch(folder, ours, stage):
    import torch

    from examples.corpus import Corpus
    from examples.gpt import GPT, next_token_loss

    saved, merged = folder / f"ours{stage}", folder / f"merged{stage}"
    run_tool(saved / "zero_to_fp32.py", saved, merged, f"--tag=global_step{HALF}")

    model = GPT(vocab_size=256, **SMALL_MODEL)
    model.load_state_dict(torch.load(merged / "pytorch_model.bin"))
    samples = Corpus(None, SMALL_MODEL["context"]).batch(HALF, BATCH)
    loss = next_token_loss(model(samples[:, :-1]), samples[:, 1:]).item()
    assert loss == pytest.approx(losses(ours, f"resume stock {stage}")[0], abs=1e-4)
