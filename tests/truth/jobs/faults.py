"""Faults that one history on equal ranks cannot show. Each scenario returns what it saw."""

import copy
import logging
import math
from functools import partial
from pathlib import Path
from unittest.mock import patch

import deepspeed
import deepspeed.comm as dist
import torch
from deepspeed.ops.adam import FusedAdam
from deepspeed.utils import logger

from tests.rigs.worker import run_scenarios
from tests.training.jobs.start import start_distributed
from tests.zero import toy
from tests.zero.features import WRAPPERS, save
from tests.zero.record import weights


class Branches(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.kind = kind
        self.trunk, self.a, self.b = (torch.nn.Linear(16, 16) for _ in range(3))

    def forward(self, rank):
        x = torch.randn(4, 16, generator=torch.Generator().manual_seed(rank))
        paths = {"order": ("ab", "ba"), "branch": ("a", "b"), "extra": ("ba", "a")}
        x = self.trunk(x.to(self.device))
        for name in paths[self.kind][bool(rank)]:
            x = getattr(self, name)(x)
        return x.square().mean()


def ranks_differ(kind, stage, persistence=0, fused=True):
    """The error of the update, or the refusal and whether any weight had changed by then."""
    model = Branches(kind)
    truth = copy.deepcopy(model)
    truth.device = "cpu"
    (sum(map(truth, range(dist.get_world_size()))) / dist.get_world_size()).backward()
    adam = {"lr": 0.1, "betas": [0.0, 0.0], "eps": 1.0, "weight_decay": 0.0}
    zero = {"reduce_bucket_size": 300, "stage3_param_persistence_threshold": persistence}
    config = toy.config(stage, "fp32", params=adam, zero=zero, gradient_clipping=0.0)
    engine = toy.start(config, fused, model=model, two_groups=False)
    model.device = engine.device

    def whole():
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            return torch.cat([param.detach().cpu().flatten() for param in model.parameters()])

    before = whole()
    try:
        engine.backward(engine(dist.get_rank()))
        engine.step()
    except RuntimeError as error:
        engine.zero_grad()
        return {"refusal": str(error), "changed": not torch.equal(whole(), before)}
    grad = torch.cat([param.grad.flatten() for param in truth.parameters()])
    update = -0.1 * grad / (grad.abs() + 1)
    return {"error": float((whole() - before - update).norm() / update.norm())}


def groups_in_another_order():
    model = toy.Toy()
    params = list(model.parameters())[:: -1 if dist.get_rank() else 1]
    try:
        deepspeed.initialize(model=model, model_parameters=params, config=toy.config(2, "bf16"))
    except ValueError as error:
        return str(error)


def skip_lines(config):
    engine = toy.start(config)
    with patch.object(logger, "log") as log:
        toy.train(engine, 0, math.nan)
    return [call.args[1] for call in log.call_args_list if call.args[0] == logging.WARNING]


def fused_adam(case):
    """FusedAdam's weights and torch's, after eight steps on gradients of one."""
    device = deepspeed.get_accelerator().current_device_name()
    ends = []
    for kind, place in (FusedAdam, device), (torch.optim.AdamW, "cpu"):
        second = torch.bfloat16 if (case, kind) == ("mixed types", FusedAdam) else torch.float32
        params = [torch.zeros(8, dtype=t, device=place) for t in (torch.float32, second)]
        optimizer = kind(params, lr=0.01, weight_decay=0.0)
        for step in range(8):
            for param in params:
                param.grad = torch.ones_like(param)
            if case == "sometimes" and step % 2:
                params[1].grad = None
            if case == "stock's state" and step == 4 and kind is FusedAdam:
                optimizer.state[params[0]]["step"] = 0  # it counts on the last parameter alone
            optimizer.step()
        ends.append([float(param[0]) for param in params])
    return ends


def load_universal_twice():
    config = toy.config(2, "bf16")
    engine = toy.start(config)
    toy.train(engine, 0)
    save(engine, "converted", universal=True)
    steps = []
    for _ in range(3):
        engine = toy.start(config | {"checkpoint": {"load_universal": True}})
        engine.load_checkpoint("converted")
        steps.append(engine.global_steps)
        toy.train(engine, 1)
        engine.save_checkpoint("converted")
    return steps


def overwriting(dies_in):
    """The step that is loaded after a second save under one tag has died, and if it is whole."""
    config, folder = toy.config(2, "bf16"), f"overwritten in {dies_in}"
    engine, saved = toy.start(config), {}
    real = {"writing": torch.save, "moving": Path.replace}[dies_in]

    def dying(first, second, **options):
        is_its_turn = dies_in == "writing" or ".ds_xpu_saved" in str(first)
        if is_its_turn and "optim_states" in str(second):
            raise OSError("No space left on device")
        return real(first, second, **options)

    for step in range(2):
        toy.train(engine, step)
        saved[engine.global_steps] = [each.clone() for each in weights(engine)]
        with patch.object(
            *((torch, "save") if dies_in == "writing" else (Path, "replace")),
            dying if step else real,
        ):
            try:
                engine.save_checkpoint(folder, "best")
            except OSError:
                if dies_in == "moving":  # only the first rank moves files, and the others wait
                    dist.barrier()
        dist.barrier()
    engine = toy.start(config)
    engine.load_checkpoint(folder)
    whole = all(map(torch.equal, weights(engine), saved[engine.global_steps]))
    return {"step": engine.global_steps, "whole": whole}


start_distributed()
run_scenarios(
    {
        **{
            f"{kind}, ZeRO-{stage}, {step}": partial(ranks_differ, kind, stage, 0, step == "fused")
            for kind in ("order", "branch")
            for stage in range(4)
            for step in ("fused", "stock")
        },
        **{f"extra, ZeRO-{stage}": partial(ranks_differ, "extra", stage) for stage in range(4)},
        "groups in another order": groups_in_another_order,
        **{f"skip, {name}": partial(skip_lines, config) for name, config in WRAPPERS.items()},
        **{
            case: partial(fused_adam, case)
            for case in ("sometimes", "mixed types", "stock's state")
        },
        "load_universal": load_universal_twice,
        **{f"dies in {when}": partial(overwriting, when) for when in ("writing", "moving")},
    }
)
