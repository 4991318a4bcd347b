"""Trainer and Accelerate as users write them. The arguments name the scenarios to run."""

import gc
import json
import os
import subprocess
import sys
import tempfile
from functools import partial

import deepspeed  # noqa: F401
import torch
import transformers
from accelerate import Accelerator, DeepSpeedPlugin
from accelerate.state import AcceleratorState
from torch.utils.data import DataLoader

import ds_xpu
from ds_xpu.runtime.kernels import launch_counts
from tests.rigs.tools import REPO
from tests.rigs.worker import run_scenarios

SAMPLES = 16
ON_HOST = "DS_XPU_HOST_DEVICES" in os.environ
LAUNCHED_WITH_ZERO = "ACCELERATE_USE_DEEPSPEED" in os.environ


class Witness:
    """Records what a model is fed and what it computes. A sample's tokens are all its number."""

    def __init__(self, model, head):
        self.model, self.samples, self.outputs = model, [], set()
        self.launches_before = launch_counts()
        model.get_input_embeddings().register_forward_pre_hook(
            lambda _, args: self.samples.extend(args[0][:, 0].tolist())
        )
        head.register_forward_hook(lambda _, __, out: self.outputs.add(f"{out.device} {out.dtype}"))

    def summary(self, wrapped, losses):
        stage = getattr(wrapped, "zero_optimization_stage", lambda: None)()
        weights = [param.double().sum().item() for param in self.model.parameters()]
        return {
            "samples": self.samples,
            "outputs": sorted(self.outputs),
            "wrapper": type(wrapped).__name__,
            "stage": stage,
            "weights": weights,
            "losses": losses,
            "kernels": sorted(launch_counts() - self.launches_before),
        }


def start_afresh():
    gc.freeze()  # DeepSpeed collects often, and each pass would walk all that is imported
    AcceleratorState._reset_state()
    if not LAUNCHED_WITH_ZERO:
        os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()


def accelerate_loop(zero_stage=None):
    start_afresh()
    plugin = DeepSpeedPlugin(zero_stage=zero_stage) if zero_stage else None
    accelerator = Accelerator(mixed_precision="bf16", deepspeed_plugin=plugin)
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=SAMPLES, num_hidden_layers=1, **shape)
    model = transformers.BertForSequenceClassification(config)
    witness = Witness(model, model.classifier)
    data = [{"input_ids": torch.full((4,), n), "labels": n % 2} for n in range(SAMPLES)]
    model, optimizer, batches = accelerator.prepare(
        model,
        torch.optim.AdamW(model.parameters(), lr=1e-2),
        DataLoader(data, batch_size=4, shuffle=True),
    )
    losses = []
    for _ in range(12):
        for batch in batches:
            loss = model(**batch).loss
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    return witness.summary(model, losses)


def trainer(zero_stage=None, pure_bf16=False, use_cpu=ON_HOST, bf16=True):
    start_afresh()
    config = None
    if zero_stage:
        config = json.loads((REPO / "examples/frameworks/zero2_auto.json").read_text())
        config["zero_optimization"]["stage"] = zero_stage
    arguments = transformers.TrainingArguments(
        tempfile.mkdtemp(dir="."),
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        num_train_epochs=4,
        learning_rate=2e-2,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        bf16=bf16,
        deepspeed=config,
        use_cpu=use_cpu,
    )
    torch.manual_seed(0)
    shape = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 4}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=SAMPLES, **shape))
    witness = Witness(model, model.lm_head)
    rows = [torch.full((4,), n) for n in range(SAMPLES)]
    trainer = transformers.Trainer(
        model.bfloat16() if pure_bf16 else model,
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        optimizer_cls_and_kwargs=(ds_xpu.optim.AdamW, {"lr": 2e-2}) if pure_bf16 else None,
    )
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return witness.summary(trainer.model_wrapped, losses)


def child_of_a_rank():
    """It inherits the rank's variables, as a spawned data loader does."""
    if os.environ["RANK"] != "0":
        return None
    code = "import accelerate, torch; print(torch.distributed.is_initialized())"
    return subprocess.check_output([sys.executable, "-c", code], text=True, timeout=300).strip()


def refusal(scenario, **options):
    try:
        scenario(**options)
    except RuntimeError as error:
        return str(error)
    return "trained"


SCENARIOS = {
    "accelerate": accelerate_loop,
    "accelerate_zero2": partial(accelerate_loop, None if LAUNCHED_WITH_ZERO else 2),
    "trainer": trainer,
    "trainer_adamw": partial(trainer, pure_bf16=True),
    "trainer_zero2": partial(trainer, 2),
    "trainer_zero3": partial(trainer, 3),
    "accelerate_zero_dropped": partial(refusal, accelerate_loop, zero_stage=2),
    "child_of_a_rank": child_of_a_rank,
    "trainer_alone": partial(refusal, trainer, use_cpu=False, bf16=False),
    "trainer_zero_alone": partial(refusal, trainer, zero_stage=2, use_cpu=False, bf16=False),
}
run_scenarios({name: SCENARIOS[name] for name in sys.argv[1:] if not name.startswith("--")})
