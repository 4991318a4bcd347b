"""The host's work in a step and a save, as rank 0 of many. Collectives return at once."""

import os
import statistics
import time
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import deepspeed
import torch
from torch.utils._pytree import tree_leaves

from benchmarks import whole_step
from benchmarks.case import Figures
from benchmarks.engines import config
from benchmarks.isolated import isolated

RANKS = (4, 32, 96, 768, 6144)
# So narrow that the time is the host's, and not that of the arithmetic.
_NARROW = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 512}
_NARROW |= {"num_hidden_layers": 16, "num_key_value_heads": 2, "num_attention_heads": 2}
_WARM_UP, _STEPS = 3, 7
_COLLECTIVES = ("allreduce", "all_gather_single", "reduce_scatter_single", "broadcast")


def as_rank_0(ranks: int, stage: int) -> dict[str, float]:
    from deepspeed.ops import __compatible_ops__
    from torch.testing._internal.distributed.fake_pg import FakeStore

    __compatible_ops__["deepspeed_shm_comm"] = False  # stock would build it, for inference alone
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(ranks))
    torch.set_num_threads(1)
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    model: Any = whole_step.llama(torch.device("cpu"), **_NARROW)
    job, ids = config(stage), torch.randint(512, (1, 4))
    job["optimizer"]["params"]["torch_adam"] = True
    job["zero_optimization"] |= {"stage3_param_persistence_threshold": 1000}
    job["zero_optimization"] |= {"reduce_bucket_size": 10**7}
    engine = deepspeed.initialize(model=model, config=job)[0]
    times = []
    for _ in range(_WARM_UP + _STEPS):
        start = time.process_time()
        engine.backward(engine(ids, labels=ids).loss)
        engine.step()
        times.append(time.process_time() - start)
    step = {"ms of a step": statistics.median(times[_WARM_UP:]) * 1e3}
    return step | _save(engine, sum(getattr(p, "ds_numel", p.numel()) for p in model.parameters()))


def _save(engine: Any, parameters: int) -> dict[str, float]:
    sizes, group = [0], torch.distributed.ProcessGroup

    def counting(stock: Any) -> Any:
        def call(*args: Any) -> Any:
            sizes.append(max(each.nbytes for each in tree_leaves(args) if torch.is_tensor(each)))
            return stock(*args)

        return call

    counted = {name: counting(getattr(group, name)) for name in _COLLECTIVES}
    with TemporaryDirectory() as folder, patch.multiple(group, **counted):
        start = time.process_time()
        engine.save_checkpoint(folder)
        seconds = time.process_time() - start
    return {
        "ms of a save": seconds * 1e3,
        "bytes that it receives, per parameter": sum(sizes) / parameters,
        "its largest buffer, per parameter": max(sizes) / parameters,
    }


def _compare(ranks: int, stage: int) -> dict[str, float]:
    ours = isolated(as_rank_0, ranks, stage)
    with patch.dict(os.environ, DS_XPU_DISABLE="1", DS_ACCELERATOR="cpu"):
        stock = isolated(as_rank_0, ranks, stage)
    figures = {f"stock's {name}": value for name, value in stock.items() if "ms" in name} | ours
    return {f"{ranks} ranks, ZeRO-{stage}: {name}": value for name, value in figures.items()}


def figures(device: torch.device) -> Figures:
    jobs = [(ranks, stage) for ranks in RANKS for stage in (1, 2, 3) if device.type == "cpu"]
    return {f"many ranks, {n}, ZeRO-{stage}": partial(_compare, n, stage) for n, stage in jobs}
