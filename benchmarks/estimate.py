"""The peak that `ds_xpu_report config` estimates for the 1.24B Llama, over its real peak."""

import json
import os
import subprocess
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

from benchmarks import whole_step
from benchmarks.case import Figures
from benchmarks.engines import config, engine_for, free_memory
from ds_xpu.commands.findings import GIB

_STEPS = 3  # the moments exist, and ZeRO-3 prefetches, only from the second


class Job(NamedTuple):
    config: dict[str, Any]
    fused: bool = True
    checkpointing: bool = False
    liger: bool = False


def _estimated(job: Job, device: torch.device) -> int:
    memory = torch.get_device_module(device).get_device_properties(device).total_memory
    with TemporaryDirectory() as folder:
        model = Path(folder, "config.json")
        model.write_text(json.dumps(whole_step.LLAMA | {"model_type": "llama"}))
        command = ["ds_xpu_report", "config", "-", "--json", "--timeout=150"]
        options = [f"--model={model}", f"--seq-len={whole_step.TOKENS}", f"--device={memory / GIB}"]
        options += ["--checkpointing"] * job.checkpointing + ["--liger"] * job.liger
        answer = subprocess.run(
            [*command, *options],
            input=json.dumps(job.config).encode(),
            stdout=subprocess.PIPE,
            env=os.environ | {"DS_XPU_FUSED_STEP": str(int(job.fused))},
        )
    return json.loads(answer.stdout)["peak_bytes"]


def _measured(job: Job, device: torch.device) -> int:
    module = torch.get_device_module(device)
    free_memory()
    held_by_others = module.memory_allocated()
    module.reset_peak_memory_stats()
    model: Any = whole_step.llama(device)
    if job.checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if job.liger:
        liger = import_module("liger_kernel.transformers.model.llama")
        model.forward = partial(liger.lce_forward, model)
    tokens = torch.randint(model.config.vocab_size, (1, whole_step.TOKENS), device=device)
    with engine_for(model, job.config, job.fused) as engine:
        for _ in range(_STEPS * engine.gradient_accumulation_steps()):
            engine.backward(engine(tokens, labels=tokens).loss)
            engine.step()
    return module.max_memory_allocated() - held_by_others


def jobs() -> Iterator[tuple[str, Job]]:
    for stage in range(4):
        for step in ("fused", "stock"):
            yield f"ZeRO-{stage}, {step}", Job(config(stage), step == "fused")
    for stage in (2, 3):
        lean = config(stage, "AdamW8bit", bf16_masters=True)
        lean["zero_optimization"]["reduce_bucket_size"] = 5 * 10**7
        name = f"ZeRO-{stage}, bf16 masters, AdamW8bit"
        yield name, Job(lean)
        yield f"{name}, checkpoints", Job(lean, checkpointing=True)
        yield f"{name}, checkpoints, Liger's loss", Job(lean, checkpointing=True, liger=True)
        accumulating = lean | {"gradient_accumulation_steps": 2}
        yield (
            f"{name}, checkpoints, Liger's loss, accumulating",
            Job(accumulating, True, True, True),
        )


def _compare(name: str, job: Job, device: torch.device) -> dict[str, float]:
    measured = _measured(job, device)
    return {
        f"{name}: GiB at the peak": measured / GIB,
        f"{name}: the estimate over that": _estimated(job, device) / measured,
    }


def figures(device: torch.device) -> Figures:
    if device.type == "cpu":  # torch keeps no peak for it
        return {}
    return {f"estimate, {name}": partial(_compare, name, job, device) for name, job in jobs()}
