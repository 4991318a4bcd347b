"""What DS_XPU_MAP_CUDA adds to the step of a model so small that the host's time is all of it."""

import time
from functools import partial
from typing import Any

import torch

from benchmarks import whole_step
from benchmarks.case import Figures
from benchmarks.compression import SHAPES
from benchmarks.engines import config, engine_for
from benchmarks.isolated import isolated
from ds_xpu.patches import cuda_scripts

_STEPS = 500


def added_share(device_name: str) -> float:
    """The fastest step after mapping, beside the fastest before it."""
    torch.set_num_threads(1)
    model = whole_step.llama(torch.device(device_name), **SHAPES)
    ids = torch.randint(SHAPES["vocab_size"], (1, 64), device=device_name)

    def seconds(engine: Any) -> float:
        start = time.perf_counter()
        engine.backward(engine(ids, labels=ids).loss)
        engine.step()
        return time.perf_counter() - start

    with engine_for(model, config(2), fused=True) as engine:
        before = min(seconds(engine) for _ in range(_STEPS))
        cuda_scripts.DEVICES.apply()
        return min(seconds(engine) for _ in range(_STEPS)) / before - 1


def _figures(device: torch.device) -> dict[str, float]:
    return {"% that mapping CUDA adds to a step": 100 * isolated(added_share, device.type)}


def figures(device: torch.device) -> Figures:
    return {} if device.type == "cuda" else {"mapping": partial(_figures, device)}
