"""What sharding costs besides the links: rank 0 of four, whose collectives return at once."""

import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import deepspeed
import torch

from benchmarks import whole_step
from benchmarks.case import Figures
from benchmarks.engines import apply_patches, config
from benchmarks.isolated import isolated

WAYS = ("plain torch", "stock ZeRO-2", "our ZeRO-2", "stock ZeRO-3", "our ZeRO-3", "FSDP2")
_WARM_UP, _STEPS = 4, 12
# So narrow that the device is always waiting for the host.
_NARROW = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 1024,
    "num_key_value_heads": 2,
    "num_attention_heads": 2,
}


def passes(way: str, device_name: str, changes: dict[str, int], tokens: int) -> dict[str, float]:
    from torch.testing._internal.distributed.fake_pg import FakeStore

    device = torch.device(device_name)
    module = torch.get_device_module(device)
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="4")
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=4)
    model: Any = whole_step.llama(device, **changes)
    ids = torch.randint(model.config.vocab_size, (1, tokens), device=device)
    model, backward, step = _sharded(way, model, device)

    def timed(action: Callable[[], Any]) -> tuple[Any, float]:
        module.synchronize()
        start = time.perf_counter()
        result = action()
        module.synchronize()
        return result, (time.perf_counter() - start) * 1e3

    rows = []
    for _ in range(_WARM_UP + _STEPS):
        if device.type != "cpu":
            module.reset_peak_memory_stats()
        loss, forward = timed(lambda: model(ids, labels=ids).loss)
        row = {"ms forward": forward, "ms backward": timed(partial(backward, loss))[1]}
        row["ms of both passes"] = sum(row.values())
        if device.type != "cpu":
            row["GiB at their peak, less the moments"] = (
                module.max_memory_allocated() - _moments(model)
            ) / 2**30
        rows.append(row | {"ms of the step": timed(step)[1]})
    return {name: statistics.median(row[name] for row in rows[_WARM_UP:]) for name in rows[0]}


def _moments(model: Any) -> int:
    """Whether they exist depends on chance here, since nothing writes the reduced gradients."""
    states = model.basic_optimizer.state.values() if hasattr(model, "basic_optimizer") else ()
    return sum(getattr(value, "nbytes", 0) for state in states for value in state.values())


def _sharded(way: str, model: Any, device: torch.device) -> tuple[Any, Any, Any]:
    if way == "FSDP2":
        from torch.distributed.fsdp import fully_shard

        for part in [*model.model.layers, model]:
            fully_shard(part)
    if "ZeRO" not in way:
        return model, torch.Tensor.backward, model.zero_grad
    if way.startswith("our"):
        if device.type == "cuda":
            import_module("benchmarks.nvidia")
        apply_patches()
    job = config(int(way[-1]))
    job["optimizer"]["params"] |= {"torch_adam": True, "fused": True}
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=job)[0]
    return engine, engine.backward, engine.step


def _compare(device: torch.device) -> dict[str, float]:
    runs = {way: isolated(passes, way, device.type, {}, whole_step.TOKENS) for way in WAYS}
    figures = {f"{way}: {name}": value for way in WAYS for name, value in runs[way].items()}
    for way, name, peer in (
        ("2", "ms backward", "plain torch"),
        ("3", "ms of both passes", "FSDP2"),
    ):
        for owner in ("stock", "our"):
            ratio = runs[f"{owner} ZeRO-{way}"][name] / runs[peer][name]
            figures[f"{owner} ZeRO-{way}: {name} over {peer}'s"] = ratio
    return figures


def _growth(device: torch.device) -> dict[str, float]:
    def whole(way: str, layers: int) -> float:
        found = isolated(passes, way, device.type, _NARROW | {"num_hidden_layers": layers}, 8)
        return found["ms of both passes"] + found["ms of the step"]

    return {
        f"{way}: a step's time for 160 narrow layers over 16": whole(way, 160) / whole(way, 16)
        for way in ("our ZeRO-2", "our ZeRO-3")
    }


def figures(device: torch.device) -> Figures:
    growth: Figures = {"sharding, growth": partial(_growth, device)}
    return (
        growth if device.type == "cpu" else {"sharding, passes": partial(_compare, device)} | growth
    )
