"""`llamafactory-cli train` on two XPUs, with the settings of its own ZeRO configs."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.recipes.test_recipes import ANSWER, PROMPT, save_base
from tests.rigs.launch import environment, free_port
from tests.rigs.tools import TOOLS, require_path

pytestmark = pytest.mark.slow

AUTO = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
COMMON = dict.fromkeys((*AUTO, "gradient_clipping"), "auto") | {
    "zero_allow_untested_optimizer": True,
    "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 16},
    "bf16": {"enabled": "auto"},
}
SIZES = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
STAGES = {
    2: {"allgather_bucket_size": 5e8, "reduce_bucket_size": 5e8, "round_robin_gradients": True},
    3: dict.fromkeys(SIZES, "auto") | {"stage3_gather_16bit_weights_on_model_save": True},
}


@pytest.mark.parametrize(("stage", "tuning"), [(2, "lora"), (3, "full")])
def test_it_trains_on_our_zero_and_resumes(tmp_path, stage, tuning):
    tool = require_path(TOOLS / "llamafactory", ".ci/install-llamafactory.sh")
    save_base(tmp_path)
    zero = {"stage": stage, "overlap_comm": False, "contiguous_gradients": True} | STAGES[stage]
    files = {
        "zero.json": COMMON | {"zero_optimization": zero},
        "pairs.json": [{"instruction": PROMPT, "input": "", "output": ANSWER}] * 16,
        "dataset_info.json": {"pairs": {"file_name": "pairs.json"}},
        "job.yaml": {
            **{"model_name_or_path": "base", "stage": "sft", "finetuning_type": tuning},
            **{"dataset": "pairs", "dataset_dir": ".", "template": "empty", "output_dir": "tuned"},
            **{"do_train": True, "deepspeed": "zero.json", "bf16": True, "learning_rate": 1e-2},
            **{"max_steps": 4, "save_steps": 2, "logging_steps": 1, "report_to": "none"},
        },
    }
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    variables = environment("xpu", 2)
    variables["PYTHONPATH"] += f":{tool}"
    last = tmp_path / "tuned/checkpoint-4"

    def train():
        done = subprocess.run(
            [sys.executable, tool / "bin/llamafactory-cli", "train", "job.yaml"],
            env=variables | {"MASTER_PORT": str(free_port())},
            cwd=tmp_path,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        assert done.returncode == 0, done.stdout[-8000:]
        assert "the fused optimizer step is in use" in done.stdout
        assert "own collectives" not in done.stdout
        history = json.loads((last / "trainer_state.json").read_text())["log_history"]
        return [each["loss"] for each in history], done.stdout

    whole, _ = train()
    assert whole[-1] < whole[0]
    shutil.rmtree(last)
    resumed, output = train()
    assert resumed == whole and "checkpoint-2" in output
