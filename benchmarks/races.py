"""Offload against the resident job, with streams that stall at random. A missing wait shows."""

import random
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from typing import Any
from unittest.mock import patch

import torch

from benchmarks import whole_step
from benchmarks.case import Figures
from benchmarks.engines import config, engine_for
from ds_xpu.zero.wire.lane import Lane

STEPS = 300
_SMALL = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4}
_HOST = {"device": "cpu"}
_OFFLOADS = {
    2: {"offload_optimizer": _HOST},
    3: {"offload_optimizer": _HOST, "offload_param": _HOST},
}


def _losses(device: torch.device, stage: int, lean: bool, offload: dict[str, Any]) -> list[float]:
    job = config(stage, "AdamW8bit" if lean else "AdamW", bf16_masters=lean)
    job["optimizer"]["params"] |= {"lr": 1e-3} | ({} if lean else {"torch_adam": True})
    job["zero_optimization"] |= {"reduce_bucket_size": 1, "stage3_max_reuse_distance": 0, **offload}
    # Clipping would make the last bits depend on the order in which the norm is summed.
    job |= {"gradient_clipping": 0.0, "gradient_accumulation_steps": 2}
    text = torch.tensor(list("".join(topics.values()).encode()), device=device)
    starts = random.Random(0).choices(range(len(text) - 512), k=2 * STEPS)
    model = whole_step.llama(device, **_SMALL, attn_implementation="eager")
    losses = []
    with engine_for(model, job, fused=True) as engine:
        for start in starts:
            ids = text[start : start + 512].view(4, -1)
            losses.append(engine(ids, labels=ids).loss)
            engine.backward(losses[-1])
            engine.step()
    return torch.stack(losses).tolist()


def _stalling(run: Callable[..., Any], ballast: torch.Tensor) -> Callable[..., Any]:
    def stall() -> None:
        if random.random() < 0.2:
            torch.neg(ballast)

    def stalled(lane: Lane, work: Callable[[], Any], reading: Any = None) -> Any:
        def late_work() -> None:
            stall()
            work()

        stall()
        event = run(lane, late_work, reading)
        stall()
        return event

    return stalled


def _compare(device: torch.device, stage: int, lean: bool) -> dict[str, float]:
    name = f"ZeRO-{stage}{', bf16 masters and AdamW8bit' * lean}"
    torch.use_deterministic_algorithms(True, warn_only=True)
    resident = _losses(device, stage, lean, {})
    with (
        patch.object(Lane, "run", _stalling(Lane.run, torch.ones(1 << 27, device=device))),
        patch("ds_xpu.zero.offload.streaming.CHUNK", 1 << 18),
    ):
        offloaded = _losses(device, stage, lean, _OFFLOADS[stage])
    torch.use_deterministic_algorithms(False)
    return {
        f"{name}: losses that differ": sum(
            a != b for a, b in zip(resident, offloaded, strict=True)
        ),
        f"{name}: mean of the last 100 losses, resident": sum(resident[-100:]) / 100,
        f"{name}: the same, offloaded": sum(offloaded[-100:]) / 100,
    }


def figures(device: torch.device) -> Figures:
    jobs = () if device.type == "cpu" else ((2, False), (3, False), (3, True))
    return {
        f"races, ZeRO-{s}{', lean' * lean}": partial(_compare, device, s, lean) for s, lean in jobs
    }
