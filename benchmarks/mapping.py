"""What DS_XPU_MAP_CUDA adds to the step of a model so small that the host's time is all of it."""

import cProfile
from functools import partial

import torch

from benchmarks import whole_step
from benchmarks.case import Figures
from benchmarks.engines import config, engine_for
from benchmarks.isolated import isolated
from ds_xpu.patches import cuda_scripts

_STEPS = 500

SHAPES = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2}
SHAPES |= {"num_attention_heads": 2, "num_key_value_heads": 2}


def added_share(device_name: str) -> float:
    """From a profile, which overstates it. Two timings differ by more than the mapping costs."""
    torch.set_num_threads(1)
    cuda_scripts.DEVICES.apply()
    model = whole_step.llama(torch.device(device_name), **SHAPES)
    ids = torch.randint(SHAPES["vocab_size"], (1, 64), device=device_name)
    with engine_for(model, config(2), fused=True) as engine:
        for steps in (1, _STEPS):  # the first loads the kernels
            with cProfile.Profile() as profile:
                for _ in range(steps):
                    engine.backward(engine(ids, labels=ids).loss)
                    engine.step()
    times = [(str(entry.code), entry.inlinetime) for entry in profile.getstats()]
    ours = sum(seconds for code, seconds in times if "integrations/cuda" in code)
    return ours / (sum(seconds for _, seconds in times) - ours)


def _figures(device: torch.device) -> dict[str, float]:
    return {"% that mapping CUDA adds to a step": 100 * isolated(added_share, device.type)}


def figures(device: torch.device) -> Figures:
    return {} if device.type == "cuda" else {"mapping": partial(_figures, device)}
