"""Trains a weight of 1.0 by steps of 1e-4, which rounding to nearest in bf16 would drop."""

import deepspeed
import torch

from tests.rigs.worker import run_scenarios
from tests.training.jobs.start import start_distributed
from tests.zero import toy


def train(optimizer="AdamW", **options):
    params = {"lr": 1e-4, "weight_decay": 0.0, "eps": 1e-8}
    model = toy.Toy({"weight": (4096,)})
    torch.nn.init.ones_(model.weight)
    try:
        config = toy.config(2, "bf16", optimizer, params=params, **options)
        engine = toy.start(config, model=model, two_groups=False)
    except RuntimeError as error:
        return str(error)
    for _ in range(100):
        toy.backward(engine, {"weight": torch.ones(1)})
        engine.step()
    weight = deepspeed.utils.safe_get_full_fp32_param(model.weight)
    return {"weight": float(weight.float().mean()), "lines": engine.logged}


start_distributed()
run_scenarios(
    {
        "version": lambda: deepspeed.__version__,
        "ordinary": train,
        "ordinary again": train,
        "bf16 masters": lambda: train(bf16=toy.BF16_MASTERS),
        "8 bits": lambda: train("AdamW8bit", bf16=toy.BF16_MASTERS),
    }
)
