"""Whole steps on four ranks of host devices, over a loopback link that `tc` has slowed.

It needs the right to make a network namespace. The link is slowed until stock ZeRO-2 spends 60% of
its time on it.
"""

import json
import os
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import deepspeed
import psutil
import torch
import torch.distributed as dist

from benchmarks import whole_step
from benchmarks.case import Figures
from benchmarks.engines import config, engine_for
from benchmarks.isolated import as_ranks, isolated
from ds_xpu.hardware.cards import Rates
from ds_xpu.planner.config.parser import Parsed
from ds_xpu.planner.memory import open_model
from ds_xpu.planner.plan.speed import MATMUL_SHARE, speed
from ds_xpu.zero.footprint.settings import settings_of
from ds_xpu.zero.footprint.timeline import Workload

RANKS, MICRO_BATCHES, TOKENS, SHARE_ON_THE_LINK = 4, 4, 32, 0.6
SHAPES = {
    "vocab_size": 2048,
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
}
STOCK = "stock ZeRO-2"
WAYS = (
    STOCK,
    "our ZeRO-2",
    "our ZeRO-2, compressed",
    "our ZeRO-1",
    "stock ZeRO-3",
    "our ZeRO-3",
    "FSDP2",
)
COMPRESSION = {"zero_quantized_gradients": True, "zero_quantized_weights": True}


def _true_reduce_scatter(group: Any, output: Any, whole: Any, options: Any) -> Any:
    """gloo's own is an all-reduce inside, which sends twice the bytes."""
    rows = torch.empty_like(whole)
    work = dist.all_to_all_single(rows, whole, group=group, async_op=True)
    assert work is not None
    work.wait()
    total = rows.view(group.size(), -1).sum(0).view_as(output)
    output.copy_(total / group.size() if options.reduceOp == dist.ReduceOp.AVG else total)
    return work


def _job(way: str) -> dict[str, Any]:
    job = config(int(way.partition("-")[2][0]))
    job["gradient_accumulation_steps"] = MICRO_BATCHES
    # In scale with the model, so that ZeRO-3 holds a layer or two of it, as of a large one.
    job["zero_optimization"] |= {
        "reduce_bucket_size": 1 << 20,
        "stage3_prefetch_bucket_size": 1 << 19,
        "stage3_max_live_parameters": 2_200_000,
        "stage3_max_reuse_distance": 2_200_000,
        "stage3_param_persistence_threshold": 1000,
    }
    job["zero_optimization"] |= COMPRESSION if "compressed" in way else {}
    return job


@contextmanager
def _stepper(way: str) -> Iterator[Any]:
    model: Any = whole_step.llama(torch.device("cpu"), **SHAPES)
    ids = torch.randint(SHAPES["vocab_size"], (1, TOKENS))
    if way != "FSDP2":
        with engine_for(model, _job(way), fused=way.startswith("our")) as engine:

            def step() -> None:
                for _ in range(MICRO_BATCHES):
                    engine.backward(engine(ids, labels=ids).loss)
                    engine.step()

            yield step
        return
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    for part in [*model.float().model.layers, model]:
        fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

    def fsdp_step() -> None:
        for _ in range(MICRO_BATCHES):
            model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    yield fsdp_step


def _carried() -> int:
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def _measure(way: str) -> tuple[float, float]:
    """The seconds of a step, and the bytes that the interface carried for each rank."""
    rows = []
    with _stepper(way) as step:
        for _ in range(11):
            dist.barrier()
            start, sent = time.perf_counter(), _carried()
            step()
            dist.barrier()
            rows.append((time.perf_counter() - start, _carried() - sent))
    seconds, carried = map(statistics.median, zip(*rows[2:], strict=True))
    return seconds, carried / RANKS


def _limit(bytes_per_second: float) -> None:
    """All ranks share the one interface."""
    if dist.get_rank() == 0:
        rate = [
            "rate",
            f"{round(RANKS * bytes_per_second * 8)}bit",
            "burst",
            "128k",
            "limit",
            "64m",
        ]
        subprocess.run(["tc", "qdisc", "replace", "dev", "lo", "root", "tbf", *rate], check=True)
    dist.barrier()


def _predicted(way: str, link: float, passes: float) -> float:
    """`plan`'s model, given the link's rate and the time of the passes on a free link."""
    with TemporaryDirectory() as folder:
        settings = whole_step.LLAMA | SHAPES | {"model_type": "llama"}
        Path(folder, "config.json").write_text(json.dumps(settings))
        timeline = open_model(folder).trace(Workload(TOKENS))
    os.environ["DS_XPU_FUSED_STEP"] = str(int(way.startswith("our")))
    parsed = Parsed(_job(way))
    parsed.settle_batch(RANKS)
    matmul = timeline.flops * MICRO_BATCHES / passes / MATMUL_SHARE / 1e12
    rates = Rates(matmul, memory=float("inf"), host=float("inf"), link=link / 1e9)
    return speed(timeline, settings_of(parsed, RANKS), rates).seconds


def on_each_rank() -> dict[str, float]:
    deepspeed.init_distributed()
    dist.ProcessGroup.reduce_scatter_single = _true_reduce_scatter  # type: ignore[assignment]
    free, carried = _measure(STOCK)
    on_the_link = free * SHARE_ON_THE_LINK / (1 - SHARE_ON_THE_LINK)
    _limit(link := carried / on_the_link)
    # Some ranks compute while others wait, so that first rate is too fast.
    _limit(link := link * (_measure(STOCK)[0] - free) / on_the_link)
    found = {way: _measure(way) for way in WAYS}
    parameters = whole_step.llama(torch.device("meta"), **SHAPES).num_parameters()  # type: ignore[operator]
    figures = {
        "MB/s for each rank": link / 1e6,
        f"{STOCK}: share of its time on the link": 1 - free / found[STOCK][0],
    }
    for way, (seconds, sent) in found.items():
        figures[f"{way}: s of a step"] = seconds
        figures[f"{way}: bytes sent per parameter"] = sent / parameters
        figures[f"{way}: speed over {STOCK}'s"] = found[STOCK][0] / seconds
        if way.startswith("our"):
            ratio = _predicted(STOCK, link, free) / _predicted(way, link, free)
            figures[f"{way}: the same, as plan predicts"] = ratio
    return figures


def in_the_namespace() -> dict[str, float]:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    return isolated(on_each_rank, ranks=as_ranks(RANKS, port=29500))


def figures(device: torch.device) -> Figures:
    def run() -> dict[str, float]:
        return isolated(in_the_namespace, prefix=["unshare", "--map-root-user", "--net"])

    return {"slow link": run} if device.type == "cpu" else {}
