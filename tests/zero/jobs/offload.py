"""Offloaded jobs beside resident ones."""

from functools import partial
from pathlib import Path
from unittest.mock import patch

import deepspeed
import torch
from deepspeed.utils import safe_get_full_fp32_param

from ds_xpu.runtime.kernels import launch_counts
from ds_xpu.zero.offload import streaming
from tests.rigs.worker import run_scenarios
from tests.training.jobs.start import start_distributed
from tests.zero import toy

HOST = {"device": "cpu"}
SHAPES = {"wide": (300, 301), "frozen": (9,), "long": (70_001,), "unused": (7,), "end": (3,)}
STATES = {
    "fp32": {"dtype": "fp16"},
    "bf16": {"dtype": "bf16", "bf16": toy.BF16_MASTERS},
    "lean": {"dtype": "bf16", "optimizer": "AdamW8bit", "bf16": toy.BF16_MASTERS},
}


def start(stage, state, offloaded=True, shapes=SHAPES):
    zero = {"offload_optimizer": HOST} | ({"offload_param": HOST} if stage == 3 else {})
    config = toy.config(
        stage, zero=zero if offloaded else {}, gradient_accumulation_steps=2, **STATES[state]
    )
    return toy.start(config, model=toy.Toy(shapes), two_groups=False)


def masters(engine):
    trained = (param for param in engine.parameters() if param.requires_grad)
    return torch.cat([safe_get_full_fp32_param(param).cpu().flatten().float() for param in trained])


def train(engine, steps=range(4)):
    for step in steps:
        toy.train(engine, step, float("inf") if step == 1 else 1.0)
    return masters(engine)


def beside_resident(stage, state):
    resident = start(stage, state, offloaded=False)
    first, wanted = masters(resident), train(resident)
    resident.destroy()
    before = launch_counts()
    with patch.object(streaming, "CHUNK", 1 << 14):
        engine = start(stage, state)
        found = train(engine)
        engine.save_checkpoint(folder := f"{state}-{stage}", "saved")
        resumed = start(stage, state)
        resumed.load_checkpoint(folder)
        same = torch.equal(train(engine, [5]), train(resumed, [5]))
    moments = [
        t
        for s in engine.basic_optimizer.state.values()
        for t in s.values()
        if getattr(t, "ndim", 0)
    ]
    files = Path(folder, "saved").glob("*optim_states.pt")
    moved, due = found - first, wanted - first
    return {
        "error": float((found - wanted).norm() / due.norm()),
        "share": float(moved @ due / (due @ due)),
        "skipped": engine.skipped_steps,
        "resumed": same,
        "on the host": bool(moments) and all(each.is_cpu for each in moments),
        "updates": sum(n for name, n in (launch_counts() - before).items() if "partition_" in name),
        "saved bytes": sum(path.stat().st_size for path in files) / len(found),
    }


def too_little_ram():
    with (
        patch("ds_xpu.hardware.ram.available", lambda: 1 << 20),
        patch("ds_xpu.zero.offload.pinned.host_empty", side_effect=AssertionError("allocated")),
    ):
        try:
            start(2, "fp32")
        except MemoryError as error:
            return str(error)


start_distributed()
deepspeed.ops.op_builder.OpBuilder.jit_load = None  # nothing here may wait for a compiler
run_scenarios(
    {
        **{f"{s}, ZeRO-{n}": partial(beside_resident, n, s) for s in STATES for n in (1, 2, 3)},
        "too little RAM": too_little_ram,
    },
    checks_streams=True,
)
