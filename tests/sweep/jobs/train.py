"""`train.py NAME...` trains each model in every way, and holds its update to plain torch's.

`train.py` alone lists the names. SWEEP_WAYS, with commas, limits the ways.
"""

import copy
import faulthandler
import logging
import os
import sys
import traceback
import warnings
from functools import partial

import deepspeed
import torch
import torch.distributed as dist

from tests.rigs.worker import report, run_scenarios
from tests.sweep import vision
from tests.sweep.subject import NotTiny
from tests.training.jobs.start import start_distributed

vision.import_torchvision()

import peft  # noqa: E402
from transformers import PreTrainedModel  # noqa: E402
from transformers.integrations import HfDeepSpeedConfig  # noqa: E402

from tests.sweep import adapters, architectures  # noqa: E402

STEPS, LR, TOLERANCE, SECONDS_FOR_A_MODEL = 2, 0.01, 2e-3, 240
# With these settings Adam's update grows with the gradient, and has no memory.
ADAM = {"lr": LR, "betas": (0.0, 0.0), "eps": 1.0, "weight_decay": 0.0}
# A tiny model then behaves as a large one does: every block is released after each use.
RELEASING = {"stage": 3, "stage3_max_reuse_distance": 0, "stage3_param_persistence_threshold": 0}
OFFLOADS = {key: {"device": "cpu"} for key in ("offload_optimizer", "offload_param")}
LOADED = "from_pretrained"  # where Transformers makes the model in partitions
WAYS = {"ZeRO-2": {"stage": 2}, "ZeRO-3": RELEASING, "offload": RELEASING | OFFLOADS}
WAYS[LOADED] = RELEASING


def seed(step):
    return step * dist.get_world_size() + dist.get_rank()


def plain_weights(subject, checkpoints, nudged=False):
    """`nudged` moves each weight by a rounding's worth before the last step."""
    model = subject.copy(checkpoints)
    trained = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(trained, **ADAM)
    for step in range(STEPS):
        model.zero_grad()
        for param in trained if nudged and step else ():
            param.data = param.nextafter(param.flatten().roll(1).view(param.shape)).detach()
        subject.loss(model, seed(step)).backward()
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in trained]
        flat = torch.cat([grad.flatten() for grad in grads]).to(DEVICE) / dist.get_world_size()
        dist.all_reduce(flat)
        for param, grad in zip(
            trained, flat.cpu().split([p.numel() for p in trained]), strict=True
        ):
            param.grad = grad.view(param.shape)
        optimizer.step()
    return dict(model.named_parameters())


def loaded(model, config):
    """The model as `from_pretrained` makes it under this config, with PEFT's adapters if any."""
    base = architectures.subject("llama").model if isinstance(model, peft.PeftModel) else model
    folder = "saved"
    base.save_pretrained(folder)  # only rank 0 writes
    dist.barrier()
    partitioning = HfDeepSpeedConfig(config)  # Transformers keeps only a weak reference
    again = type(base).from_pretrained(folder, dtype=torch.float32)
    if base is not model:
        again = peft.get_peft_model(again, copy.deepcopy(model.active_peft_config))
    del partitioning
    # Not every weight and buffer is saved, and those are drawn anew.
    with deepspeed.zero.GatheredParameters(list(again.parameters()), modifier_rank=0):
        for name, param in again.named_parameters():
            wanted = model.get_parameter(name)
            was_loaded = getattr(param, "_is_hf_initialized", False) and base is model
            assert not was_loaded or torch.equal(param.cpu(), wanted), f"{name} was not loaded"
            param.data.copy_(wanted)
            param.requires_grad = wanted.requires_grad
    for name, buffer in again.named_buffers():
        buffer.copy_(model.get_buffer(name))
    return again.to(DEVICE).train()


def engine_weights(subject, checkpoints, way):
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "optimizer": {"type": "AdamW", "params": ADAM | {"torch_adam": True}},
        "zero_optimization": WAYS[way] | {"reduce_bucket_size": 30_000},
        "zero_force_ds_cpu_optimizer": False,
    }
    model = subject.copy(checkpoints)
    if way == LOADED:
        model = loaded(model, config)
    engine = deepspeed.initialize(model=model, config=config)[0]
    try:
        for step in range(STEPS):
            engine.backward(subject.loss(engine, seed(step), engine.device))
            engine.step()
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            return {name: p.detach().cpu().clone() for name, p in model.named_parameters()}
    finally:
        engine.destroy()


@torch.no_grad()
def worst_tensor(before, truth, found, nudged=None):
    """Each tensor's update is held apart, since a wrong bias would hide in a global norm."""
    moved = {name: float((truth[name] - before[name]).float().norm()) for name in before}
    for name, wanted in truth.items():
        noise = 1e-4 * max(moved.values()) + 1e-6 * float(wanted.float().norm())
        noise += 4 * float((nudged[name] - wanted).float().norm()) if nudged else 0
        error = float((found[name] - wanted).float().norm())
        if not error <= TOLERANCE * moved[name] + noise:
            return f"wrong: {name} is off by {error:.3g} after moving {moved[name]:.3g}"
    return "right"


def outcomes(make):
    faulthandler.dump_traceback_later(SECONDS_FOR_A_MODEL, exit=True)
    try:
        subject = make()
    except NotTiny:
        return {}
    before, found = dict(subject.model.named_parameters()), {}
    for checkpoints in (False, True) if subject.checkpoint else (False,):
        truth = plain_weights(subject, checkpoints)
        can_load = isinstance(subject.model, PreTrainedModel | peft.PeftModel) and not checkpoints
        for way in os.environ.get("SWEEP_WAYS", ",".join(WAYS)).split(","):
            name = way + ", checkpoints" * checkpoints
            if way != LOADED or can_load:
                try:
                    weights = engine_weights(subject, checkpoints, way)
                    found[name] = worst_tensor(before, truth, weights)
                    if found[name] != "right":  # batch norms can magnify one rounding
                        nudged = plain_weights(subject, checkpoints, nudged=True)
                        found[name] = worst_tensor(before, truth, weights, nudged)
                except Exception:
                    found[name] = f"raised: {traceback.format_exc(-6)}"
    return found


SUBJECTS = architectures.subjects() | adapters.subjects() | vision.subjects()
if sys.argv[1:]:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    start_distributed()
    DEVICE = deepspeed.get_accelerator().current_device_name()
    run_scenarios({name: partial(outcomes, SUBJECTS[name]) for name in sys.argv[1:]})
else:
    report(list(SUBJECTS))
