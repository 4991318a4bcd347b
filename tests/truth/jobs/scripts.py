"""What scripts do to an engine, where the right answer is an error or needs another program."""

import copy
from functools import partial
from pathlib import Path
from unittest.mock import patch

import deepspeed
import deepspeed.comm as dist
import torch
from deepspeed.runtime.zero import GatheredParameters
from torch import nn

from ds_xpu.op_builder.builder import HostBuilder
from tests.rigs.worker import notices, run_scenarios
from tests.training.jobs.start import start_distributed
from tests.zero import toy
from tests.zero.features import save

RELEASING = {"stage3_max_reuse_distance": 0, "stage3_param_persistence_threshold": 0}
ADAM = {"lr": 0.1, "betas": [0.0, 0.0], "eps": 1.0, "weight_decay": 0.0}


def config(stage, **rest):
    return toy.config(stage, "fp32", params=ADAM, zero=RELEASING, gradient_clipping=0.0, **rest)


def new_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 90), nn.Tanh(), nn.Linear(90, 8))


def start(model, settings):
    return deepspeed.initialize(model=model, config=settings)[0]


def loss_of(model, rank=None):
    rank = dist.get_rank() if rank is None else rank
    x = torch.randn(4, 8, generator=torch.Generator().manual_seed(rank))
    return model(x.to(next(model.parameters()).device)).square().mean()


def train(engine):
    engine.backward(loss_of(engine))
    engine.step()


def weights(model):
    with GatheredParameters(list(model.parameters())):
        return torch.cat([param.detach().cpu().flatten() for param in model.parameters()])


def error_after(model, steps):
    """Against plain torch, as a share of the distance moved."""
    truth, ranks = new_model(), dist.get_world_size()
    before = weights(truth)
    for _ in range(steps):
        truth.zero_grad()
        (sum(loss_of(truth, rank) for rank in range(ranks)) / ranks).backward()
        for param in truth.parameters():
            param.data -= 0.1 * param.grad / (param.grad.abs() + 1)
    return float((weights(model) - weights(truth)).norm() / (weights(truth) - before).norm())


def refusal(action):
    try:
        action()
    except (AssertionError, RuntimeError, ValueError) as error:
        return str(error)


def unfrozen(stage):
    model = new_model()
    model[0].requires_grad_(False)
    engine = start(model, config(stage))
    train(engine)
    model[0].weight.requires_grad_()
    return refusal(partial(train, engine))


def retired(stage):
    model = new_model()
    first = start(model, config(stage))
    train(first)
    second = start(model, config(stage))
    stopped = refusal(partial(train, first))
    first.destroy()
    train(second)
    return {"refusal": stopped, "error": error_after(model, 2)}


def optimizer_used_twice():
    model, settings = new_model(), config(2)
    del settings["optimizer"]
    optimizer = torch.optim.AdamW(model.parameters())
    initialize = partial(deepspeed.initialize, model=model, optimizer=optimizer, config=settings)
    _earlier = initialize()
    return refusal(initialize)


def engines_without_an_optimizer():
    """As when Trainer evaluates before and after it trains."""
    model, bare = new_model(), config(3)
    del bare["optimizer"]
    with notices() as lines:
        engines = [start(model, bare)]
    with torch.no_grad():
        loss_of(engines[0])
    engines += [start(model, config(3)), start(model, bare)]
    for _ in range(3):
        train(engines[1])
        with torch.no_grad():
            losses = [float(loss_of(each)) for each in engines]
    return {"error": error_after(model, 3), "losses": len(set(losses)), "log": lines}


def backward_without_the_engine(stage):
    engine = start(new_model(), config(stage))
    for _ in range(2):
        loss_of(engine.module).backward()
        engine.step()
    return error_after(engine.module, 2)


def changed_in_place():
    model = new_model()
    model[1].register_forward_hook(lambda _module, _inputs, output: output.mul_(2))
    return refusal(partial(train, start(model, config(3))))


def state_dict_elsewhere():
    """One rank's own state goes to a job with other buckets, and to DeepSpeed's own class."""
    engine = start(new_model(), config(2))
    train(engine)
    by_rank = [copy.deepcopy(engine.optimizer.state_dict())] * dist.get_world_size()
    other = toy.start(config(2), fused=False, model=new_model(seed=1), two_groups=False)
    other.optimizer.load_state_dict(by_rank, load_from_fp32_weights=True)
    train(other)
    with patch("ds_xpu.zero.scope.every_job", False):
        stock = start(new_model(), config(2))
    stopped = refusal(partial(stock.optimizer.load_state_dict, by_rank))
    return {"error": error_after(other.module, 2), "refusal": stopped}


def universal(stage):
    """Whether the frozen weights come back, and which ops the conversion built."""
    engines, folder = [], Path(f"universal{stage}")
    for seed in (0, 1):
        model = new_model(seed)
        model[0].requires_grad_(False)
        engines.append(start(model, config(stage, checkpoint={"load_universal": bool(seed)})))
    train(engines[0])
    with patch.object(HostBuilder, "load") as build:
        save(engines[0], folder, universal=True)
    engines[1].load_checkpoint(folder, "saved_universal")
    return {"same": torch.equal(*map(weights, engines)), "builds": build.call_count}


def compiled_transform():
    x = torch.ones(3)
    compiled = torch.compile(torch.func.grad(torch.sum), backend="eager", fullgraph=True)
    return compiled(x).tolist()


start_distributed()
run_scenarios(
    {
        **{
            f"{each.__name__} {stage}": partial(each, stage)
            for each in (unfrozen, retired, universal, backward_without_the_engine)
            for stage in (1, 2, 3)
        },
        **{
            each.__name__: each
            for each in (
                *(optimizer_used_twice, engines_without_an_optimizer, changed_in_place),
                *(state_dict_elsewhere, compiled_transform),
            )
        },
    }
)
