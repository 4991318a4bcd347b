"""`other_defaults.py NAME...` checks our attention, packing and `plan`'s count on each model."""

import copy
import logging
import sys
import warnings
from functools import partial
from unittest.mock import patch

import torch
import transformers

from ds_xpu.attention import routing
from ds_xpu.planner.memory.model import build
from tests.rigs.tools import REPO
from tests.rigs.worker import run_scenarios
from tests.sweep import architectures
from tests.sweep.subject import NotTiny

sys.path.append(str(REPO / "examples/recipes"))
from packing import keeps_samples_apart


def gradients(subject, least_scores=1 << 60, device="xpu", trains=False):
    model = subject.copy().to(device).train(trains)
    with patch.object(routing, "LEAST_SCORES", least_scores):
        subject.loss(model, 0, device).backward()
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])


def attention(subject):
    """With every call ours, against torch's math path. None if the model makes no such call."""
    try:
        theirs = gradients(subject)
    except Exception:  # it does not run on the simulated device, or only trains with dropout
        return None
    with patch.object(routing, "attend", wraps=routing.attend) as ours:
        error = (gradients(subject, 0) - theirs).norm() / theirs.norm()
    if not ours.called:
        return None
    if not gradients(subject, 0, trains=True).isfinite().all():
        return "wrong: the gradients with dropout are not finite"
    # A ReLU can magnify one rounding, and then torch's own flash kernel is as far off.
    of_flash = (gradients(subject, device="cpu") - theirs.cpu()).norm() / theirs.norm().cpu()
    is_right = error.cpu() < max(1e-3, 2 * of_flash)
    return "right" if is_right else f"wrong: the gradients are off by {error:.2g}"


@torch.no_grad()
def packing(subject):
    """None if the recipes would not pack for it."""
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    config = copy.deepcopy(subject.model.config)
    if not keeps_samples_apart(config):
        return None
    samples = torch.randint(3, 60, [12]).split([7, 5])
    try:
        model = transformers.AutoModelForCausalLM.from_config(config).to("xpu").eval()
        alone = [model(input_ids=each[None].to("xpu"), use_cache=False).logits for each in samples]
    except Exception:  # the tiny config suits only another head
        return None
    model.set_attn_implementation("ds_xpu")
    row = {"input_ids": torch.cat(samples).tolist(), "seq_lengths": [7, 5]}
    batch = transformers.BatchEncoding(DataCollatorForLanguageModeling(0)([row])).to("xpu")
    del batch["labels"]
    packed, alone = model(**batch, use_cache=False).logits, torch.cat(alone, 1)
    error = (packed - alone).norm() / alone.norm()
    return "right" if error < 1e-4 else f"wrong: the logits are off by {error:.2g}"


def count(subject):
    """None if `plan` refuses the model."""
    try:
        counted = build(copy.deepcopy(subject.model.config), torch.float32).num_parameters()
    except Exception:  # `plan` refuses it, with whatever the model's own code raised
        return None
    # A tiny model's pretraining heads and pooler are a large share of it.
    body = subject.model.base_model.named_parameters()
    whole = sum(each.numel() for name, each in body if "pooler" not in name)
    return "right" if counted >= 0.99 * whole else f"wrong: {counted} of {whole} are counted"


def outcomes(name):
    try:
        subject = architectures.subject(name)
    except NotTiny:
        return {}
    found = {check.__name__: check(subject) for check in (attention, packing, count)}
    return {check: outcome for check, outcome in found.items() if outcome}


warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
run_scenarios({name: partial(outcomes, name) for name in sys.argv[1:]})
