"""What a step costs an xpu device besides time: waits, temporaries, and the whole job's peak."""

import gc
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.zero import cases, toy
from tests.zero.features import TORCH_ADAMW, WRAPPERS

SHAPES = {f"weight{index}": (4096,) for index in range(64)}
PARAMETERS = 64 * 4096


class Watch(TorchDispatchMode):
    """Counts the ops that bring a value from the device to the host, and fp64 copies."""

    waits = widened = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        reads_device = any(torch.is_tensor(each) and each.is_xpu for each in tree_leaves(args))
        is_tensor = torch.is_tensor(result)
        if reads_device and (result.is_cpu if is_tensor else isinstance(result, int | float)):
            self.waits += 1
        if is_tensor and result.dtype == torch.float64:
            self.widened = max(self.widened, result.numel())
        return result


def _start(config, fused=True):
    return toy.start(config, fused, model=toy.Toy(SHAPES))


def _step_costs(config, fused):
    engine = _start(config, fused)
    for step in range(2):  # after which DeepSpeed's throughput timer starts
        toy.train(engine, step)
    toy.backward(engine, toy.gradients(SHAPES, 2))
    gc.collect()  # an earlier engine, freed during the step, would hide a temporary
    torch.xpu.reset_peak_memory_stats()
    before = torch.xpu.memory_allocated()
    with ExitStack() as stack:
        owners = (torch.xpu, torch.xpu.Stream, torch.xpu.Event)
        waits = [stack.enter_context(patch.object(owner, "synchronize")) for owner in owners]
        timer = stack.enter_context(patch.object(engine.tput_timer, "_synchronize"))
        watch = stack.enter_context(Watch())
        engine.step()
    temporary = torch.xpu.max_memory_allocated() - before
    engine.destroy()
    return {
        "waits": watch.waits + sum(wait.call_count for wait in waits),
        "waits of the throughput timer": timer.call_count,
        "temporary bytes per parameter": temporary / PARAMETERS,
    }


def step_costs(config):
    return {"fused": _step_costs(config, True), "stock": _step_costs(config, False)}


def offload_copies(stage):
    found = {}
    for fused in (False, True):
        engine = _start(toy.config(stage, "bf16", zero=cases.STOCK_OFFLOAD), fused)
        with Watch() as watch:
            toy.train(engine, 0)
        found["ours" if fused else "stock"] = watch.widened
    return found | {"lines": engine.logged}


def peak(config, fused=True):
    """Bytes per parameter, from building the engine through two steps."""
    gc.collect()
    torch.xpu.reset_peak_memory_stats()
    before = torch.xpu.memory_allocated()
    engine = _start(config, fused)
    # Broadcast, so that the dictated gradients take no room.
    values = {name: torch.ones(1) for name in SHAPES}
    for _ in range(2 * engine.gradient_accumulation_steps()):
        toy.backward(engine, values)
        engine.step()
    most = torch.xpu.max_memory_allocated() - before
    engine.destroy()
    return most / PARAMETERS


def _zero2(optimizer="AdamW", **options):
    return toy.config(2, "bf16", optimizer, zero={"reduce_bucket_size": 8192}, **options)


_SMALL = {"bf16": toy.BF16_MASTERS, "gradient_accumulation_steps": 2}
SCENARIOS = {
    **{f"costs, {name}": partial(step_costs, config) for name, config in WRAPPERS.items()},
    "costs, torch's AdamW": partial(step_costs, TORCH_ADAMW),
    **{f"fp64 copies, ZeRO-{stage}": partial(offload_copies, stage) for stage in (2, 3)},
    "peak, stock": partial(peak, _zero2(), fused=False),
    "peak, fp32 masters": partial(peak, _zero2(gradient_accumulation_steps=2)),
    "peak, bf16 masters": partial(peak, _zero2(**_SMALL)),
    "peak, 8-bit moments": partial(peak, _zero2("AdamW8bit", **_SMALL)),
}
