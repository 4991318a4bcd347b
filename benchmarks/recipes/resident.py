"""The same step in plain torch and PEFT, with TRL's loss and the whole model on the GPU in bf16."""

import time
from typing import Any

import peft
import torch
from trl.trainer.utils import add_fused_lm_head

from benchmarks.recipes import bases
from benchmarks.recipes.runs import Run

_LAYERS_THAT_FIT = 20  # of 70B


def _seconds(run: Run, layers: int, device: torch.device) -> float:
    config = bases.config_of(run.base)
    config.num_hidden_layers, config.use_cache = layers, False
    model: Any = bases.without_weights(config).to_empty(device=device).train()
    for each in (*model.parameters(), *model.buffers()):
        each.data.zero_()  # as in the recipes' files
    model.activation_checkpointing_enable()
    add_fused_lm_head(model)
    if run.script == "lora":
        adapters = peft.LoraConfig(r=16, target_modules="all-linear")
        model = peft.get_peft_model(model, adapters, autocast_adapter_dtype=False)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
    ids, times = torch.randint(256, (1, run.tokens), device=device), []
    for _ in range(run.steps):
        start = time.perf_counter()
        for _ in range(run.accumulation):
            model(input_ids=ids, labels=ids, fused_lm_head=True).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.accelerator.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def seconds(run: Run, device: torch.device) -> float:
    """A model that does not fit is timed at two depths, and its time follows from those."""
    layers = bases.config_of(run.base).num_hidden_layers
    if run.base == "8B" and (run.script == "lora" or run.tokens <= 2048):
        return _seconds(run, layers, device)
    shallow, deep = (_seconds(run, _LAYERS_THAT_FIT // share, device) for share in (2, 1))
    return deep + (deep - shallow) * (layers - _LAYERS_THAT_FIT) / (_LAYERS_THAT_FIT // 2)
