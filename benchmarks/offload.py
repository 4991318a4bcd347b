"""Full fine-tunes whose state does not fit the card, with Liger and activation checkpoints."""

import os
import statistics
import threading
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from tempfile import TemporaryDirectory
from typing import Any

import deepspeed
import psutil
import torch

from benchmarks import whole_step
from benchmarks.case import Figures
from benchmarks.engines import apply_patches, config, join_alone
from benchmarks.isolated import isolated

# Llama 3's shapes with untied weights, the tokens of a step, and the GiB that torch may allocate.
MODELS: dict[str, tuple[dict[str, Any], int, int | None]] = {
    "3.61B": (
        {"hidden_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 24},
        4096,
        None,
    ),
    "8.03B": ({"hidden_size": 4096, "num_hidden_layers": 32, "intermediate_size": 14336}, 8192, 11),
}
WAYS = {
    "3.61B": ("stock ZeRO-2", "FSDP2", "our ZeRO-2", "our lean ZeRO-3"),
    "8.03B": ("our lean ZeRO-3",),
}
_WARM_UP, _STEPS = 2, 3
_GIB = 2**30


def job_for(way: str, width: int, micro_batch: int) -> dict[str, Any]:
    """As Trainer fills in DeepSpeed's usual offload configs."""
    is_lean, stage = "lean" in way, int(way[-1])
    job = config(stage, "AdamW8bit" if is_lean else "AdamW", bf16_masters=is_lean)
    pinned = {"device": "cpu", "pin_memory": True}
    job["zero_optimization"] |= {"offload_optimizer": pinned, "reduce_bucket_size": width**2}
    if stage == 3:
        job["zero_optimization"] |= {
            "offload_param": pinned,
            "stage3_prefetch_bucket_size": int(0.9 * width**2),
            "stage3_param_persistence_threshold": 10 * width,
            "stage3_gather_16bit_weights_on_model_save": True,
        }
    return job | {"train_micro_batch_size_per_gpu": micro_batch}


class _RamWatch(threading.Thread):
    """The most that the machine's available memory fell, which counts pinned memory too."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self._before, self.most = psutil.virtual_memory().available, 0
        self.start()

    def run(self) -> None:
        while True:
            self.most = max(self.most, self._before - psutil.virtual_memory().available)
            time.sleep(0.05)


def train(way: str, size: str, device_name: str, saves: bool) -> dict[str, float]:
    from liger_kernel.transformers import apply_liger_kernel_to_llama
    from transformers.integrations import HfDeepSpeedConfig

    device, (shapes, tokens, cap) = torch.device(device_name), MODELS[size]
    module = torch.get_device_module(device)
    if cap:
        total = module.get_device_properties(0).total_memory
        module.set_per_process_memory_fraction(cap * _GIB / total)
    join_alone("cpu:gloo,cuda:nccl" if way == "FSDP2" and device.type == "cuda" else None)
    apply_liger_kernel_to_llama()
    ids = torch.randint(whole_step.LLAMA["vocab_size"], (tokens // 2048, 2048), device=device)
    ram = _RamWatch()
    job = {} if way == "FSDP2" else job_for(way, shapes["hidden_size"], len(ids))
    in_pieces = job and HfDeepSpeedConfig(job)  # at ZeRO-3, Transformers then builds it in pieces
    model: Any = whole_step.llama(device, tie_word_embeddings=False, **shapes)
    del in_pieces
    model.gradient_checkpointing_enable()
    parameters = sum(getattr(each, "ds_numel", each.numel()) for each in model.parameters())
    if way.startswith("our"):
        if device.type == "cuda":
            import_module("benchmarks.nvidia")
        apply_patches()
    engine, backward, step = _with_deepspeed(model, job) if job else _with_fsdp2(model)

    def timed(action: Callable[[], Any]) -> float:
        module.synchronize()
        start = time.perf_counter()
        action()
        module.synchronize()
        return time.perf_counter() - start

    losses, rows = [], []

    def both_passes() -> None:
        losses.append(engine(ids, labels=ids).loss)
        backward(losses[-1])

    for turn in range(_WARM_UP + _STEPS):
        if turn == _WARM_UP:
            module.reset_peak_memory_stats()
        rows.append([timed(both_passes), timed(step)])
    in_passes, in_step = map(statistics.median, zip(*rows[_WARM_UP:], strict=True))
    figures = {
        "s of the passes": in_passes,
        "s of the step": in_step,
        "tokens/s": tokens / (in_passes + in_step),
        "GiB on the card": module.max_memory_allocated() / _GIB,
        "first loss": losses[0].item(),
        "last loss": losses[-1].item(),
    }
    if saves:
        figures["checkpoint bytes per parameter"] = _save_and_resume(engine) / parameters
        timed(both_passes), timed(step)
    return figures | {
        "GiB of RAM": ram.most / _GIB,
        "RAM bytes per parameter": ram.most / parameters,
    }


def _save_and_resume(engine: Any) -> int:
    with TemporaryDirectory() as folder:
        engine.save_16bit_model(folder)
        os.remove(f"{folder}/pytorch_model.bin")
        engine.save_checkpoint(folder, "saved")
        engine.load_checkpoint(folder, "saved")
        return sum(entry.stat().st_size for entry in os.scandir(f"{folder}/saved"))


def _with_deepspeed(model: Any, job: dict[str, Any]) -> tuple[Any, Any, Any]:
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=job)[0]
    return engine, engine.backward, engine.step


def _with_fsdp2(model: Any) -> tuple[Any, Any, Any]:
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

    model.float()
    for part in [*model.model.layers, model]:
        precision = MixedPrecisionPolicy(torch.bfloat16)
        fully_shard(part, mp_policy=precision, offload_policy=CPUOffloadPolicy())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step() -> None:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return model, torch.Tensor.backward, step


def _figures(device: torch.device, size: str, way: str) -> dict[str, float]:
    found = isolated(train, way, size, device.type, "lean" in way)
    return {f"{size}, {way}: {name}": value for name, value in found.items()}


def figures(device: torch.device) -> Figures:
    if device.type == "cpu":
        return {}
    return {
        f"offload, {size}, {way}": partial(_figures, device, size, way)
        for size, ways in WAYS.items()
        for way in ways
    }
