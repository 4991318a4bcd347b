"""What four ranks send, with and without compression, and what a lying backend does to them."""

import math
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_fp32_param

from ds_xpu.runtime.kernels import launch_counts
from tests.rigs.collectives import Finished
from tests.rigs.worker import notices, run_scenarios
from tests.training.jobs.start import start_distributed
from tests.zero import toy

COMPRESSED = {"zero_quantized_gradients": True, "zero_quantized_weights": True}
# Each of the process group's methods, and how often its data crosses the ring.
TRIPS = {"allreduce": 2, "all_gather_single": 1, "reduce_scatter_single": 1, "all_to_all_single": 1}
OTHERS = ("allgather", "broadcast", "reduce", "reduce_scatter", "alltoall", "send", "recv")


def start(stage, zero=None, **options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
    model[0].odd = torch.nn.Parameter(torch.zeros(21))  # so that a row needs padding
    config = toy.config(
        stage, "bf16", zero={"reduce_bucket_size": 70_000} | (zero or {}), **options
    )
    config["optimizer"]["params"] |= {"lr": 1e-3}
    return toy.start(config, model=model, two_groups=False)


def step(engine, seed, factor=1.0):
    for micro in range(engine.gradient_accumulation_steps()):
        random = torch.Generator().manual_seed(100 * seed + 10 * micro + dist.get_rank())
        x = torch.randn(16, 256, generator=random).to(engine.device, torch.bfloat16)
        loss = (engine(x) - x).float().square().mean()
        engine.backward(loss * factor)
        engine.step()
    return loss.item()


def weights(engine):
    params = list(engine.module.parameters())
    with deepspeed.zero.GatheredParameters(params):
        return torch.cat([param.detach().cpu().flatten() for param in params])


@contextmanager
def intercepted(names, call):
    """`call(name, real, output, *rest)` stands in for the group's methods."""

    def method(name, real):
        return lambda group, *args: call(name, partial(real, group), *args)

    kind = dist.ProcessGroup
    with patch.multiple(kind, **{name: method(name, getattr(kind, name)) for name in names}):
        yield


def traffic(stage, micro_batches, zero=None):
    engine = start(
        stage, zero, gradient_accumulation_steps=micro_batches, wall_clock_breakdown=True
    )
    step(engine, 0)
    sent, kinds, ranks = [], set(), dist.get_world_size()

    def count(name, real, *args):
        tensors = [each for each in torch.utils._pytree.tree_leaves(args) if torch.is_tensor(each)]
        is_sum = getattr(args[-1], "reduceOp", dist.ReduceOp.SUM) == dist.ReduceOp.SUM
        is_aligned = name == "allreduce" or max(each.nbytes for each in tensors) % (16 * ranks) == 0
        kinds.add((name, str(tensors[0].dtype), is_sum and is_aligned))
        sent.append(max(each.nbytes for each in tensors) * TRIPS.get(name, 1) * (ranks - 1) / ranks)
        return real(*args)

    with intercepted([*TRIPS, *OTHERS], count), notices() as lines:
        step(engine, 1)
    return {
        "bytes": sum(sent),
        "parameters": len(weights(engine)),
        "kinds": list(kinds),
        "log": lines,
    }


def compression(stage):
    plain, engine, before = start(stage), start(stage, COMPRESSED), launch_counts()
    losses = [[step(each, seed) for seed in range(12)] for each in (plain, engine)]
    kernels = launch_counts() - before
    kept = weights(engine)
    step(engine, 12, math.nan if dist.get_rank() == 1 else 1.0)
    skipped = engine.skipped_steps == 1 and torch.equal(weights(engine), kept)
    engine.save_checkpoint(f"compressed-{stage}")
    resumed = start(stage, COMPRESSED)
    resumed.load_checkpoint(f"compressed-{stage}")
    ends = [[step(each, seed) for seed in (13, 14)] for each in (engine, resumed)]
    return {
        "losses": losses,
        "kernels": kernels,
        "skipped": skipped,
        "resumed": ends[0] == ends[1] and torch.equal(weights(engine), weights(resumed)),
        "weights": hash(tuple(weights(engine).tolist())),
    }


def lying(method, fault, at):
    """The last rank's call number `at` goes wrong, though it still takes part in it."""
    calls, earlier = [], {}

    def call(name, real, output, *rest):
        target = output[0] if isinstance(output, list) else output
        untouched = target.clone()
        real(output, *rest).wait()
        calls.append(name)
        if len(calls) == at and dist.get_rank() == dist.get_world_size() - 1:
            half = target.numel() // 2
            wrong = {
                "drop": untouched,
                "cut short": torch.cat([target.view(-1)[:half], untouched.view(-1)[half:]]).view_as(
                    target
                ),
                "stale NaNs": target * math.nan,
                "repeat": earlier.get(target.shape, target * 2),
                "garble": target.view(-1).roll(1).view_as(target) + (target.numel() == 1),
            }
            target.copy_(wrong[fault])
        earlier[target.shape] = target.clone()
        return Finished()

    return intercepted([method], call)


def faulty_step(stage, method, fault, zero=None):
    """The error, and whether the masters are those of as many steps without a fault."""
    engine, clean = start(stage, zero), start(stage, zero)
    step(engine, 0)
    try:
        with lying(method, fault, at=2):
            for seed in (1, 2):
                step(engine, seed)
    except RuntimeError as error:
        engine.zero_grad()
        for seed in range(engine.global_steps):
            step(clean, seed)
        found, wanted = (map(safe_get_full_fp32_param, e.parameters()) for e in (engine, clean))
        return {"error": str(error), "changed": not all(map(torch.equal, found, wanted))}


def faulty_start(method, zero=None):
    try:
        with lying(method, "garble", at=2):
            start(2, zero)
    except RuntimeError as error:
        return str(error)


def generation():
    from tests.features.models import prompts, tiny_model

    found = []
    for fused in (False, True):
        config = toy.config(3, "fp32", zero={"stage3_max_reuse_distance": 0})
        engine = toy.start(config, fused, model=tiny_model("llama"), two_groups=False)
        for turn in range(2):
            ids = prompts(turn + dist.get_rank(), padding=0)["input_ids"].to(engine.device)
            ids = engine.module.eval().generate(ids, min_new_tokens=3, max_new_tokens=3)
            engine.train()
            engine.backward(engine(ids, labels=ids, use_cache=False).loss)
            engine.step()
        found.append(ids.tolist())
        engine.destroy()
    return found


FAULTS = [
    (2, "reduce_scatter_single", None),
    (2, "all_gather_single", None),
    (3, "reduce_scatter_single", None),
    (3, "all_gather_single", None),
    (2, "all_to_all_single", COMPRESSED),
]
start_distributed()
run_scenarios(
    {
        **{f"ZeRO-{s}, G={g}": partial(traffic, s, g) for s in (1, 2, 3) for g in (1, 3)},
        **{f"ZeRO-{s}, compressed": partial(traffic, s, 1, COMPRESSED) for s in (1, 2, 3)},
        **{f"compression {stage}": partial(compression, stage) for stage in (1, 2, 3)},
        "generation": generation,
        **{f"start, {name}": partial(faulty_start, name, COMPRESSED) for name in TRIPS},
        **{
            f"{fault} {method} {stage}": partial(faulty_step, stage, method, fault, zero)
            for stage, method, zero in FAULTS
            for fault in ("drop", "cut short", "repeat", "garble")
        },
        "stale NaNs": partial(faulty_step, 2, "all_gather_single", "stale NaNs"),
    },
    checks_streams=True,
)
