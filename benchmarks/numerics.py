"""A pretrained model's held-out loss after a short fine-tune, with each choice of numerics."""

import socket
import statistics
from pydoc_data.topics import topics
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.case import Figures
from benchmarks.engines import config, engine_for
from benchmarks.isolated import as_ranks, isolated
from benchmarks.slow_link import COMPRESSION

MODEL = "EleutherAI/pythia-14m"
RANKS, STEPS, SEEDS, TOKENS, HELD_OUT = 2, 60, (0, 1, 2), 128, 32
_BF16_MASTERS, _BASES = "bf16 masters", ("bf16", "int8", "nf4")
CHOICES = (
    *("fp32 masters", _BF16_MASTERS, f"{_BF16_MASTERS}, AdamW8bit", "compression"),
    *(f"LoRA, {base} base" for base in _BASES),
)


class _WideProducts(TorchDispatchMode):
    """Sums in fp32 and rounds once, as a GPU does. Most CPUs multiply bf16 many times slower."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.mm.default:
            return op(*(each.float() for each in args)).to(args[0].dtype)
        return op(*args, **kwargs or {})


def _job(choice: str) -> tuple[Any, dict[str, Any]]:
    import peft
    from transformers import AutoModelForCausalLM

    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16).train()
    is_lora, optimizer = "LoRA" in choice, "AdamW8bit" if "8bit" in choice else "AdamW"
    job = config(3 if is_lora else 2, optimizer, _BF16_MASTERS in choice)
    job["optimizer"]["params"]["lr"] = 5e-4 if is_lora else 5e-5
    job["zero_optimization"] |= COMPRESSION if choice == "compression" else {}
    for base in (each for each in _BASES[1:] if each in choice):
        job["zero_optimization"]["zero_quantized_nontrainable_weights"] = True
        job["ds_xpu"] = {"frozen_base": base}
    if is_lora:
        adapters = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        model = peft.get_peft_model(model, adapters, autocast_adapter_dtype=False)
    return model, job


def _held_out_losses(choice: str, seed: int, rows: torch.Tensor) -> list[float]:
    """Before and after."""
    torch.manual_seed(seed)
    order = HELD_OUT + torch.randperm(len(rows) - HELD_OUT)[: STEPS * RANKS]
    model, job = _job(choice)
    with engine_for(model, job, fused=True) as engine, _WideProducts():

        @torch.no_grad()
        def held_out() -> float:
            ours = rows[dist.get_rank() : HELD_OUT : RANKS].split(4)
            loss = torch.stack([engine(input_ids=ids, labels=ids).loss for ids in ours]).mean()
            dist.all_reduce(loss)
            return loss.item() / RANKS

        before = held_out()
        for ids in rows[order[dist.get_rank() :: RANKS]].split(1):
            engine.backward(engine(input_ids=ids, labels=ids).loss)
            engine.step()
        return [before, held_out()]


def on_each_rank() -> dict[str, float]:
    from transformers import AutoTokenizer

    deepspeed.init_distributed()
    paragraphs = dict.fromkeys("\n\n".join(topics.values()).split("\n\n"))  # some are repeated
    ids = AutoTokenizer.from_pretrained(MODEL)("\n\n".join(paragraphs)).input_ids
    rows = torch.tensor(ids[: len(ids) // TOKENS * TOKENS]).view(-1, TOKENS)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    figures = {}
    for choice in CHOICES:
        before, after = zip(*(_held_out_losses(choice, seed, rows) for seed in SEEDS), strict=True)
        figures[f"{choice}: held-out loss before"] = before[0]
        figures[f"{choice}: after, the mean of the seeds"] = statistics.mean(after)
        figures[f"{choice}: its lowest"], figures[f"{choice}: its highest"] = min(after), max(after)
    return figures


def figures(device: torch.device) -> Figures:
    def run() -> dict[str, float]:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        return isolated(on_each_rank, ranks=as_ranks(RANKS, port))

    return {"numerics": run} if device.type == "cpu" else {}
