"""Training steps under DeepSpeed, with the fused optimizer step beside the stock one."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.autograd import DeviceType

from benchmarks.case import Figures
from benchmarks.engines import config, engine_for, free_memory
from ds_xpu.runtime.kernels import launch_counts

# Llama 3.2 1B's shapes: 1.24B parameters.
LLAMA = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
TOKENS = 2048
_WARM_UP, _STEPS = 3, 15
_PHASES = ("forward", "backward", "engine.step()")


def llama(device: torch.device, seed: int = 0, **changes: Any) -> torch.nn.Module:
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(seed)
    with device:
        shapes = LlamaConfig.from_dict(LLAMA | {"use_cache": False} | changes)
        return AutoModelForCausalLM.from_config(shapes, dtype=torch.bfloat16)


def _train_llama(device: torch.device, job: dict[str, Any], fused: bool) -> dict[str, float]:
    """Medians in ms, peaks in bytes per parameter, and the last loss on the one batch."""
    module = torch.get_device_module(device)
    free_memory()
    held_by_others = module.memory_allocated()
    model = llama(device)
    parameters = sum(weight.numel() for weight in model.parameters())
    tokens = torch.randint(LLAMA["vocab_size"], (1, TOKENS), device=device)
    samples = defaultdict(list)

    def phase(name: str, call: Any) -> Any:
        module.reset_peak_memory_stats()
        module.synchronize()
        start = time.perf_counter()
        result = call()
        module.synchronize()
        samples[f"ms of {name}"].append((time.perf_counter() - start) * 1e3)
        peak = module.max_memory_allocated() - held_by_others
        samples[f"bytes per parameter at the peak of {name}"].append(peak / parameters)
        return result

    launches = launch_counts()
    with engine_for(model, job, fused) as engine:
        for _ in range(_WARM_UP + _STEPS):
            loss = phase("forward", lambda: engine(tokens, labels=tokens).loss)
            phase("backward", partial(engine.backward, loss))
            phase("engine.step()", engine.step)
    _check_step(launches, fused)
    times = zip(*(samples[f"ms of {name}"] for name in _PHASES), strict=True)
    samples["ms of the whole step"] = list(map(sum, times))
    medians = {label: statistics.median(values[_WARM_UP:]) for label, values in samples.items()}
    return medians | {"last loss": loss.item()}


def _peak_figures(device: torch.device, name: str, job: dict[str, Any]) -> dict[str, float]:
    """From building the model through two steps, on so few tokens that activations do not count."""
    module = torch.get_device_module(device)
    figures = {}
    for step in ("fused", "stock"):
        free_memory()
        module.reset_peak_memory_stats()
        held_by_others = module.memory_allocated()
        parameters = _two_short_steps(device, job, step == "fused")
        peak = (module.max_memory_allocated() - held_by_others) / parameters
        figures[f"{name}, {step}: bytes per parameter at the job's peak, on 8 tokens"] = peak
    return figures


def _two_short_steps(device: torch.device, job: dict[str, Any], fused: bool) -> int:
    model = llama(device)
    parameters = sum(weight.numel() for weight in model.parameters())
    tokens = torch.randint(LLAMA["vocab_size"], (1, 8), device=device)
    with engine_for(model, job, fused) as engine:
        for _ in range(2):
            engine.backward(engine(tokens, labels=tokens).loss)
            engine.step()
    return parameters


def _backward_figures(device: torch.device, stage: int) -> dict[str, float]:
    def profile(fused: bool) -> dict[str, float]:
        free_memory()
        tokens = torch.randint(LLAMA["vocab_size"], (1, TOKENS), device=device)
        with engine_for(llama(device), config(stage), fused) as engine:
            for _ in range(_WARM_UP):
                engine.backward(engine(tokens, labels=tokens).loss)
                engine.step()
            return _profile_backward(engine, engine(tokens, labels=tokens).loss)

    return {
        f"ZeRO-{stage}, {step}: {label}": value
        for step in ("fused", "stock")
        for label, value in profile(step == "fused").items()
    }


def _profile_backward(engine: Any, loss: torch.Tensor) -> dict[str, float]:
    """The device's work in one pass. For the rest of its time, the device waits for the host."""
    with torch.profiler.profile() as profiler:
        engine.backward(loss)
        torch.get_device_module(loss.device).synchronize()
    ops = [event for event in profiler.events() if event.device_type == DeviceType.CPU]
    copies = [op for op in ops if op.name in ("aten::copy_", "aten::cat") and op.kernels]
    return {
        "copies in backward": len(copies),
        "device ms of those copies": sum(op.self_device_time_total for op in copies) / 1e3,
        "device ms of all backward": sum(op.self_device_time_total for op in ops) / 1e3,
    }


def _check_step(launches_before: Any, fused: bool) -> None:
    launched = launch_counts() - launches_before
    if any(name.startswith("square_sums") for name in launched) != fused:
        raise RuntimeError(f"the wrong optimizer step ran: it launched {sorted(launched)}")


def _llama_figures(device: torch.device, name: str, job: dict[str, Any]) -> dict[str, float]:
    runs = {"fused": _train_llama(device, job, fused=True)}
    try:
        runs["stock"] = _train_llama(device, job, fused=False)
    except torch.OutOfMemoryError:
        runs["stock"] = dict.fromkeys(runs["fused"], math.nan)
    figures = {
        f"{name}, {step}: {label}": value
        for step, run in runs.items()
        for label, value in run.items()
    }
    for part in ("engine.step()", "the whole step"):
        label = f"ms of {part}"
        figures[f"{name}: speed-up of {part}"] = runs["stock"][label] / runs["fused"][label]
    return figures


class _Sums(torch.nn.Module):
    """Has gradients that cost next to nothing, since only the step is timed."""

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.weights = torch.nn.ParameterList(map(torch.randn, sizes))

    def forward(self) -> torch.Tensor:
        return torch.stack([weight.sum() for weight in self.weights]).sum()


def _step_times(*jobs: tuple[int, list[int], bool]) -> list[float]:
    """Median ms of `engine.step()` for each (ZeRO stage, tensors' sizes, fused), taken in turns."""

    def milliseconds(engine: Any, fused: bool) -> float:
        engine.backward(engine())
        launches = launch_counts()
        start = time.perf_counter()
        engine.step()
        elapsed = time.perf_counter() - start
        _check_step(launches, fused)
        return elapsed * 1e3

    free_memory()
    with ExitStack() as stack:
        engines = []
        for stage, sizes, fused in jobs:
            job = config(stage)
            job["zero_optimization"]["reduce_bucket_size"] = 10**7
            engines.append((stack.enter_context(engine_for(_Sums(sizes), job, fused)), fused))
        rounds = [[milliseconds(*each) for each in engines] for _ in range(_WARM_UP + _STEPS)]
    return [statistics.median(times) for times in zip(*rounds[_WARM_UP:], strict=True)]


def _cpu_figures(stage: int) -> dict[str, float]:
    sizes = [500_000] * 100
    fused, stock = _step_times((stage, sizes, True), (stage, sizes, False))
    name = f"engine.step() of 50M parameters at ZeRO-{stage}"
    return {
        f"{name}, fused ms": fused,
        f"{name}, stock ms": stock,
        f"{name}, speed-up": stock / fused,
    }


def _growth() -> dict[str, float]:
    pairs = {
        "200M parameters over 20M": ([2_000_000] * 100, [200_000] * 100),
        "1,000 tensors over 100, of 10^5 elements each": ([10**5] * 1000, [10**5] * 100),
        "1,000 tensors over 100, of 16 elements each": ([16] * 1000, [16] * 100),
    }
    ratios = {}
    for name, pair in pairs.items():
        large, small = _step_times(*((2, sizes, True) for sizes in pair))
        ratios[f"the fused step's time for {name}"] = large / small
    return ratios


def figures(device: torch.device) -> Figures:
    if device.type == "cpu":
        stages = {f"whole step, ZeRO-{stage}": partial(_cpu_figures, stage) for stage in (2, 3)}
        return {**stages, "whole step, scaling": _growth}
    jobs = {f"ZeRO-{stage}": config(stage) for stage in (1, 2, 3)}
    jobs["ZeRO-2, torch's AdamW"] = as_in_trainer = config(2)
    as_in_trainer["optimizer"]["params"] |= {"torch_adam": True, "fused": True}
    jobs["ZeRO-2, bf16 masters"] = config(2, bf16_masters=True)
    jobs["ZeRO-2, bf16 masters, AdamW8bit"] = config(2, "AdamW8bit", bf16_masters=True)
    timings = {
        f"whole step, {name}": partial(_llama_figures, device, name, job)
        for name, job in jobs.items()
    }
    peaks = {
        f"whole step, peak of {name}": partial(_peak_figures, device, name, job)
        for name, job in jobs.items()
        if job["zero_optimization"]["stage"] == 2 and job is not as_in_trainer
    }
    profiles = {
        f"whole step, backward of ZeRO-{stage}": partial(_backward_figures, device, stage)
        for stage in (1, 2, 3)
    }
    # Profiles last, since a profiler that has once run may slow later launches.
    return {**timings, **peaks, **profiles}
