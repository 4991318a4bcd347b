"""The held-out loss of a small Llama on Python's own source, with and without compression."""

import socket
import statistics
import sysconfig
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist

from benchmarks import whole_step
from benchmarks.case import Figures
from benchmarks.engines import config, engine_for
from benchmarks.isolated import as_ranks, isolated
from benchmarks.slow_link import COMPRESSION

RANKS, STEPS, SEEDS, ROWS, TOKENS = 2, 2000, (0, 1, 2), 4, 64
SHAPES = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}


def _held_out_loss(seed: int, compressed: bool, rows: torch.Tensor) -> float:
    job = config(2)
    job["train_micro_batch_size_per_gpu"] = ROWS
    job["zero_optimization"] |= COMPRESSION if compressed else {}
    schedule = {"total_num_steps": STEPS, "warmup_num_steps": 100}
    job |= {"scheduler": {"type": "WarmupCosineLR", "params": schedule}}
    job["optimizer"]["params"]["lr"] = 3e-3
    model = whole_step.llama(torch.device("cpu"), seed, **SHAPES)
    held_out, trained = rows[:1024], rows[1024:]
    order = torch.randperm(len(trained), generator=torch.Generator().manual_seed(seed))
    with engine_for(model, job, fused=True) as engine:
        for batch in order[: STEPS * RANKS * ROWS].view(STEPS, RANKS, ROWS)[:, dist.get_rank()]:
            engine.backward(engine(trained[batch], labels=trained[batch]).loss)
            engine.step()
        with torch.no_grad():
            return statistics.mean(
                engine(ids, labels=ids).loss.item() for ids in held_out.split(64)
            )


def on_each_rank() -> dict[str, float]:
    deepspeed.init_distributed()
    text = b"".join(map(Path.read_bytes, sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))))
    rows = torch.tensor(list(text[: len(text) // TOKENS * TOKENS])).view(-1, TOKENS)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    figures = {}
    for name, compressed in {"plain": False, "compressed": True}.items():
        losses = [_held_out_loss(seed, compressed, rows) for seed in SEEDS]
        figures[f"{name}: held-out loss, mean of the seeds"] = statistics.mean(losses)
        figures[f"{name}: its lowest"], figures[f"{name}: its highest"] = min(losses), max(losses)
    return figures


def figures(device: torch.device) -> Figures:
    def run() -> dict[str, float]:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        return isolated(on_each_rank, ranks=as_ranks(RANKS, port))

    return {"compression": run} if device.type == "cpu" else {}
