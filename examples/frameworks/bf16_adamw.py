"""Trains a language model with torch's AdamW and with ds_xpu's, in fp32, bf16 and 8 bits.

python bf16_adamw.py --plot adamw.png
"""

import argparse
import re
from collections.abc import Callable
from functools import partial
from importlib import import_module

import torch
from corpus import token_blocks
from matplotlib.figure import Figure
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import ds_xpu


def bitsandbytes_adamw(params: object, lr: float) -> torch.optim.Optimizer:
    return import_module("bitsandbytes").optim.AdamW8bit(params, lr=lr)


RUNS: dict[str, tuple[torch.dtype, Callable]] = {
    "fp32, torch AdamW": (torch.float32, partial(torch.optim.AdamW, fused=True)),
    "bf16, torch AdamW": (torch.bfloat16, partial(torch.optim.AdamW, fused=True)),
    "bf16, ds_xpu AdamW": (torch.bfloat16, ds_xpu.optim.AdamW),
    "fp32, ds_xpu AdamW8bit": (torch.float32, ds_xpu.optim.AdamW8bit),
    "bf16, ds_xpu AdamW8bit": (torch.bfloat16, ds_xpu.optim.AdamW8bit),
    "fp32, bitsandbytes AdamW8bit": (torch.float32, bitsandbytes_adamw),
    "bf16, bitsandbytes AdamW8bit": (torch.bfloat16, bitsandbytes_adamw),
}
SMALL_GPT2 = {"n_layer": 2, "n_embd": 128, "n_head": 4}
BATCH_SIZE = 2
HELD_OUT_BLOCKS = 32
EVALUATIONS = 4


@torch.no_grad()
def mean_loss(model: torch.nn.Module, blocks: torch.Tensor) -> float:
    return torch.stack([model(rows, labels=rows).loss for rows in blocks.split(8)]).mean().item()


def fine_tune(
    model: torch.nn.Module, make_optimizer: Callable, blocks: torch.Tensor, steps: int
) -> dict[int, float]:
    """The held-out loss by step. Dropout stays off, so the runs differ only in their rounding."""
    held_out, batches = blocks[:HELD_OUT_BLOCKS], blocks[HELD_OUT_BLOCKS:].split(BATCH_SIZE)
    optimizer = make_optimizer(model.parameters())
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=steps)
    losses = {0: mean_loss(model, held_out)}
    for step in range(1, steps + 1):
        batch = batches[step % len(batches)]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % max(steps // EVALUATIONS, 25) == 0 or step == steps:
            losses[step] = mean_loss(model, held_out)
            print(f"  step {step}: {losses[step]:.4f}", flush=True)
    return losses


def plot(curves: dict[str, dict[int, float]], title: str, path: str) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, losses in curves.items():
        label = f"{name}: {losses[max(losses)]:.3f}"
        axes.plot(list(losses), list(losses.values()), "o-", label=label, markersize=4)
    axes.set(title=title, xlabel="step", ylabel="held-out loss (nats per token)")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def starting_model(name: str, from_scratch: bool) -> torch.nn.Module:
    if not from_scratch:
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name, **SMALL_GPT2)).eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--from-scratch", action="store_true", help="a new, two-layer GPT-2")
    parser.add_argument("--runs", default="AdamW$", help=f"a pattern for some of {list(RUNS)}")
    parser.add_argument("--device", default="xpu", help="xpu or cpu")
    parser.add_argument("--plot", default="adamw.png")
    options = parser.parse_args()

    blocks = token_blocks(AutoTokenizer.from_pretrained(options.model)).to(options.device)
    curves = {}
    for name, (dtype, make_optimizer) in RUNS.items():
        if not re.search(options.runs, name):
            continue
        print(name, flush=True)
        model = starting_model(options.model, options.from_scratch).to(options.device, dtype)
        curves[name] = fine_tune(
            model, partial(make_optimizer, lr=options.lr), blocks, options.steps
        )
        # This separates what was learnt from the cost of a bf16 forward pass.
        print(f"  evaluated in fp32: {mean_loss(model.float(), blocks[:HELD_OUT_BLOCKS]):.4f}")
    plot(curves, f"Training {options.model}", options.plot)


if __name__ == "__main__":
    main()
