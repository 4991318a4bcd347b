"""Transformers, TRL and bitsandbytes on an XPU with no network, and a Triton that cannot launch."""

import sys
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock, patch

import torch
import transformers

from tests.recipes.test_recipes import save_base
from tests.rigs.simulated_xpu.devices import set_fp64
from tests.rigs.worker import notices, run_scenarios


def load(**options):
    return transformers.AutoModelForCausalLM.from_pretrained("base", **options)


def losses(folder, resume=None):
    data = [{"input_ids": [3, 4, 5, 6], "labels": [3, 4, 5, 6]}] * 8
    options = {"max_steps": 4, "save_steps": 2, "logging_steps": 1, "report_to": []}
    arguments = transformers.TrainingArguments(folder, per_device_train_batch_size=2, **options)
    trainer = transformers.Trainer(load(attention_dropout=0.5), arguments, train_dataset=data)
    trainer.train(resume_from_checkpoint=resume)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def resumes_with_dropout():
    with notices() as lines:
        unbroken = losses("run")
    Path("run/checkpoint-4/trainer_state.json").write_text('{"global_st')
    return {"unbroken": unbroken, "resumed": losses("run", resume=True), "lines": lines}


def largest_allocations():
    """On a Max, and on an A770."""
    found = []
    for is_max in (True, False):
        set_fp64(is_max)
        with patch("torch.empty", wraps=torch.empty) as empty:
            load(device_map={"": "xpu:0"})
        flat = (call.args[0] for call in empty.call_args_list if call.args)
        found.append(max((size for size in flat if isinstance(size, int)), default=0))
    set_fp64(True)
    return found


def broken_triton():
    """Its toolchain looks whole, and yet every launch raises."""
    triton = MagicMock(spec=ModuleType, __spec__=MagicMock(), __version__="3.7.2")
    triton.jit = lambda function: MagicMock(**{"__getitem__.side_effect": RuntimeError("gcc")})
    triton.language = MagicMock()
    parts = ("triton.language", "triton.language.extra", "triton.language.extra.libdevice")
    triton.next_power_of_2 = triton.cdiv = lambda *_: 8
    with (
        patch.dict(sys.modules, {"triton": triton} | dict.fromkeys(parts, triton.language)),
        patch("ds_xpu.triton_support.first_lack", lambda: None),
        patch("transformers.utils.is_triton_available", lambda: True),
        notices() as lines,
    ):
        import trl
        from bitsandbytes.backends import utils
        from datasets import Dataset

        data = Dataset.from_list([{"text": "small cards train large models"}] * 2)
        config = trl.SFTConfig("sft", max_steps=1, report_to=[], save_strategy="no")
        loss = trl.SFTTrainer("base", config, train_dataset=data).train().training_loss
    return {"loss": loss, "bitsandbytes uses it": utils.triton_available, "lines": lines}


parameters = save_base(Path())
run_scenarios(
    {
        "resume": resumes_with_dropout,
        "warmup": lambda: [size / parameters for size in largest_allocations()],
        "triton": broken_triton,
    }
)
