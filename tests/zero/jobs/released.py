"""`write FOLDER JOB...` saves checkpoints with a release, and `resume FOLDER JOB...` loads them.

It uses only DeepSpeed's own interface, so that every release can run it.
"""

import json
import os
import sys
from pathlib import Path

import deepspeed
import torch

BF16_MASTERS = {"bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
BOTH_OFFLOADS = OFFLOAD | {"offload_param": {"device": "cpu"}}
COMPRESSED = {"zero_quantized_gradients": True, "zero_quantized_weights": True}
JOBS = {
    "zero0": (0, "AdamW", {}, {}),
    "zero3": (3, "AdamW", {}, {}),
    "zero2-bf16-masters": (2, "AdamW", BF16_MASTERS, {}),
    "zero0-8bit": (0, "AdamW8bit", {}, {}),
    "zero2-8bit": (2, "AdamW8bit", {}, {}),
    "zero3-8bit-bf16-masters": (3, "AdamW8bit", BF16_MASTERS, {}),
    "zero2-offload": (2, "AdamW", {}, OFFLOAD),
    "zero3-offload-8bit-bf16-masters": (3, "AdamW8bit", BF16_MASTERS, BOTH_OFFLOADS),
    "zero2-compressed": (2, "AdamW", {}, COMPRESSED),
    "zero3-compressed": (3, "AdamW", {}, COMPRESSED),
}


class Weights(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = (torch.nn.Parameter(torch.zeros(size)) for size in (1031, 70))

    def forward(self, seed):
        random = torch.Generator().manual_seed(2 * seed + int(os.environ["RANK"]))
        slopes = [torch.randn(size, generator=random).to(self.a.device) for size in (1031, 70)]
        return (self.a * slopes[0]).sum() + (self.b * slopes[1]).sum()


def start(job):
    stage, optimizer, masters, zero = JOBS[job]
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": optimizer, "params": {"lr": 0.01}},
        "bf16": {"enabled": True, **masters},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 600, **zero},
    }
    model = Weights()
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]


def train(engine, steps):
    for step in steps:
        engine.backward(engine(step))
        engine.step()
    with deepspeed.zero.GatheredParameters(list(engine.parameters())):
        return [round(value, 5) for each in engine.parameters() for value in each.tolist()]


def write(folder, job):
    engine = start(job)
    train(engine, range(3))
    engine.save_checkpoint(folder / job)
    weights = train(engine, [3])
    if engine.global_rank == 0:
        for converter in (folder / job).glob("zero_to_*.py"):  # DeepSpeed's code, not data
            converter.unlink()
        (folder / job / "next_weights.json").write_text(json.dumps(weights))


def resume(folder, job):
    engine = start(job)
    engine.load_checkpoint(folder / job)
    return train(engine, [3])


action, folder, *jobs = (word for word in sys.argv[1:] if not word.startswith("--local_rank"))
deepspeed.init_distributed()
if action == "write":
    for job in jobs:
        write(Path(folder), job)
else:
    from tests.rigs.worker import run_scenarios

    run_scenarios({job: lambda job=job: resume(Path(folder), job) for job in jobs})
