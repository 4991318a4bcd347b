"""ds_xpu's AdamW under DDP and as DeepSpeed's client optimizer."""

from functools import partial

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ds_xpu
from ds_xpu.runtime.kernels import launch_counts
from tests.rigs.worker import run_scenarios

deepspeed.init_distributed()
RANK = torch.distributed.get_rank()
get_accelerator().set_device(RANK)
DEVICE = get_accelerator().device_name(RANK)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1)).to(DEVICE, torch.bfloat16)


def loss_of(model, step):
    torch.manual_seed(step * 2 + RANK)  # so the ranks' random states differ too
    inputs = torch.randn(32, 16).to(DEVICE, torch.bfloat16)
    return (model(inputs) - inputs[:, :1]).float().square().mean()


def under_ddp():
    before = launch_counts()
    model = nn.parallel.DistributedDataParallel(network())
    # Groups that are built from a set come in another order on each rank.
    optimizer = ds_xpu.optim.AdamW(list(model.parameters())[:: -1 if RANK else 1], lr=0.01)
    losses = []
    for step in range(20):
        loss = loss_of(model, step)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    weights = torch.cat([param.flatten() for param in model.parameters()]).tolist()
    return {"losses": losses, "weights": weights, "kernels": launch_counts() - before}


def under_fsdp2(optimizer_class):
    before = launch_counts()
    model = network().float()
    fully_shard(model, mesh=init_device_mesh(torch.device(DEVICE).type, (2,)))
    optimizer = optimizer_class(model.parameters(), lr=0.01)
    for step in range(4):
        torch.manual_seed(step * 2 + RANK)
        model(torch.randn(32, 16).to(DEVICE)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 1:
            set_optimizer_state_dict(model, optimizer, get_optimizer_state_dict(model, optimizer))
    weights = torch.cat([param.to_local().flatten() for param in model.parameters()]).tolist()
    return {"weights": weights, "kernels": launch_counts() - before}


def engine_for(optimizer_class, stage):
    model = network()
    config = {
        "train_micro_batch_size_per_gpu": 32,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000},
    }
    optimizer = optimizer_class(model.parameters(), lr=0.01)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def losses_of(engine, steps):
    losses = []
    for step in steps:
        loss = loss_of(engine, step)
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses


def as_client_optimizer(stage):
    before = launch_counts()
    engine = engine_for(ds_xpu.optim.AdamW, stage)
    losses = losses_of(engine, range(4))
    engine.save_checkpoint(f"stage{stage}")
    losses += losses_of(engine, range(4, 8))
    resumed = engine_for(ds_xpu.optim.AdamW, stage)
    resumed.load_checkpoint(f"stage{stage}")
    return {
        "losses": losses,
        "resumed": losses_of(resumed, range(4, 8)),
        "torch": losses_of(engine_for(torch.optim.AdamW, stage), range(8)),
        "kernels": launch_counts() - before,
    }


stages = {f"zero{stage}": partial(as_client_optimizer, stage) for stage in range(4)}
sharded = {
    "fsdp2": partial(under_fsdp2, ds_xpu.optim.AdamW),
    "fsdp2 with torch's": partial(under_fsdp2, torch.optim.AdamW),
}
run_scenarios({"ddp": under_ddp, **stages, **sharded})
