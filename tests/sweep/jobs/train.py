"""`train.py NAME...` trains each model in every way, and holds its update to plain torch's.

`train.py` alone lists the names. SWEEP_WAYS, with commas, limits the ways.
"""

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

from tests.sweep import adapters, architectures  # noqa: E402

STEPS, LR, TOLERANCE, SECONDS_FOR_A_MODEL = 2, 0.01, 2e-3, 240
# A tiny model then behaves as a large one does: every block is released after each use.
RELEASING = {"stage": 3, "stage3_max_reuse_distance": 0, "stage3_param_persistence_threshold": 0}
OFFLOADS = {key: {"device": "cpu"} for key in ("offload_optimizer", "offload_param")}
WAYS = {"ZeRO-2": {"stage": 2}, "ZeRO-3": RELEASING, "offload": RELEASING | OFFLOADS}


def seed(step):
    return step * dist.get_world_size() + dist.get_rank()


def plain_weights(subject, checkpoints):
    model = subject.copy(checkpoints)
    trained = [param for param in model.parameters() if param.requires_grad]
    for step in range(STEPS):
        model.zero_grad()
        subject.loss(model, seed(step)).backward()
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in trained]
        flat = torch.cat([grad.flatten() for grad in grads]).to(DEVICE) / dist.get_world_size()
        dist.all_reduce(flat)
        for param, grad in zip(trained, flat.cpu().split([p.numel() for p in trained]), strict=True):
            param.data -= LR * (grad / (grad.abs() + 1)).view(param.shape)
    return dict(model.named_parameters())


def engine_weights(subject, checkpoints, zero):
    # With these settings Adam's update grows with the gradient, and has no memory.
    adam = {"lr": LR, "betas": [0.0, 0.0], "eps": 1.0, "weight_decay": 0.0, "torch_adam": True}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "optimizer": {"type": "AdamW", "params": adam},
        "zero_optimization": zero | {"reduce_bucket_size": 30_000},
        "zero_force_ds_cpu_optimizer": False,
    }
    model = subject.copy(checkpoints)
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
def worst_tensor(before, truth, found):
    """Each tensor's update is held apart, since a wrong bias would hide in a global norm."""
    moved = {name: float((truth[name] - before[name]).float().norm()) for name in before}
    for name, wanted in truth.items():
        noise = 1e-4 * max(moved.values()) + 1e-6 * float(wanted.float().norm())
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
        for way, zero in WAYS.items():
            name = way + ", checkpoints" * checkpoints
            if way in os.environ.get("SWEEP_WAYS", way).split(","):
                try:
                    weights = engine_weights(subject, checkpoints, zero)
                    found[name] = worst_tensor(before, truth, weights)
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
