"""Trains each case of a JSON file for a few steps, and reports the device's peak memory.

A case has a `model` (the path of a config.json), a DeepSpeed `config` without "auto", a `seq_len`,
and perhaps `checkpointing`, `offloaded_checkpoints`, `lora_rank`, `fused` and `room`, in bytes.
"""

import gc
import json
import os
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import deepspeed
import torch
import transformers
from deepspeed.accelerator import get_accelerator

from tests.rigs.collectives import through_the_host
from tests.rigs.worker import run_scenarios


def build(case):
    settings = transformers.AutoConfig.from_pretrained(case["model"], use_cache=False)
    is_encoder = settings.model_type == "bert"
    auto = transformers.AutoModelForMaskedLM if is_encoder else transformers.AutoModelForCausalLM
    config = case["config"]
    dtype = torch.bfloat16 if config.get("bf16", {}).get("enabled") else torch.float32
    # As Trainer does at stage 3, so that no device ever holds the whole model.
    partitions = config["zero_optimization"]["stage"] == 3
    with deepspeed.zero.Init(config_dict_or_path=config) if partitions else nullcontext():
        model = auto.from_config(settings, dtype=dtype)
    if case.get("checkpointing"):
        model.activation_checkpointing_enable(offload=case.get("offloaded_checkpoints", False))
    if rank := case.get("lora_rank"):
        import peft

        adapters = peft.LoraConfig(r=rank, target_modules="all-linear")
        model = peft.get_peft_model(model, adapters, autocast_adapter_dtype=False)
    return model, settings


def measure(case):
    os.environ["DS_XPU_FUSED_STEP"] = str(int(case.get("fused", True)))
    gc.collect()
    before = torch.accelerator.memory_allocated()
    torch.accelerator.reset_peak_memory_stats()
    if room := case.get("room"):  # DeepSpeed flattens weights on the device if it sees room there
        limit = before + room
        get_accelerator().available_memory = lambda *_: limit - torch.accelerator.memory_allocated()
    model, settings = build(case)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    engine, *_ = deepspeed.initialize(model=model, model_parameters=trained, config=case["config"])
    shape = (engine.train_micro_batch_size_per_gpu(), case["seq_len"])
    tokens = torch.randint(settings.vocab_size, shape, device=engine.device)
    losses = []
    # The moments exist, and ZeRO-3 prefetches, only from the second step.
    for _ in range(2 * engine.gradient_accumulation_steps()):
        loss = engine(input_ids=tokens, labels=tokens).loss
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    engine.destroy()
    return {"peak": torch.accelerator.max_memory_allocated() - before, "losses": losses}


if __name__ == "__main__":
    deepspeed.init_distributed(get_accelerator().communication_backend_name())
    get_accelerator().set_device(int(os.environ["LOCAL_RANK"]))
    through_the_host()
    cases = json.loads(Path(sys.argv[1]).read_text())
    run_scenarios({name: partial(measure, case) for name, case in cases.items()})
