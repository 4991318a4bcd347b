"""Fits a small model with each of Lightning's packages. The argument is a JSON list of cases."""

import json
import os
import sys
from functools import partial
from importlib import import_module
from unittest import mock

import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.data import DataLoader

import ds_xpu.lightning
from tests.rigs.worker import run_scenarios

SAMPLES = 16
EPOCHS = 6
DEVICES = int(os.environ.get("WORLD_SIZE", 1))


class Network(torch.nn.Module):
    """Learns to tell odd samples from even ones, and records what it sees on the way."""

    def __init__(self, with_unused_layer):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = torch.nn.Embedding(SAMPLES, 8), torch.nn.Linear(8, 2)
        self.unused = torch.nn.Linear(2, 2) if with_unused_layer else None
        self.seen = {"samples": [], "losses": []}

    def forward(self, samples):
        logits = self.head(self.embedding(samples))
        loss = torch.nn.functional.cross_entropy(logits.float(), samples % 2)
        self.seen["samples"] += samples.tolist()
        self.seen["losses"].append(loss.item())
        self.seen["logits"] = f"{logits.device} {logits.dtype}"
        self.seen["weight"] = f"{self.head.weight.device} {self.head.weight.dtype}"
        self.seen["weight_sum"] = self.embedding.weight.float().sum().item()
        return loss


def batches():
    return DataLoader(range(SAMPLES), batch_size=4)


def fit_with_trainer(package, network, options):
    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network

        def training_step(self, samples):
            self.log("rank", 1.0 + self.global_rank, on_step=False, on_epoch=True, sync_dist=True)
            return self.network(samples)

        def test_step(self, samples):
            self.log("tested", self.network.head(self.network.embedding(samples)).device.index or 0)

        def configure_optimizers(self):
            return ds_xpu.optim.AdamW(self.parameters(), lr=0.1)

    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = package.Trainer(max_epochs=EPOCHS, **quiet, **options)
    module = Module()
    trainer.fit(module, batches())
    network.seen["mean_rank"] = trainer.callback_metrics["rank"].item() - 1
    if options["strategy"] == "deepspeed_stage_3":
        network.seen["tested_on"] = trainer.test(module, batches(), verbose=False)[0]["tested"]
    return trainer.strategy


def fit_with_fabric(package, network, options):
    fabric = package.Fabric(**options)
    if options.get("strategy", "auto") != "auto" or DEVICES > 1:
        fabric.launch()
    model, optimizer = fabric.setup(network, ds_xpu.optim.AdamW(network.parameters(), lr=0.1))
    loader = fabric.setup_dataloaders(batches())
    for _ in range(EPOCHS):
        for samples in loader:
            fabric.backward(model(samples))
            optimizer.step()
            optimizer.zero_grad()
    network.seen["mean_rank"] = float(fabric.all_reduce(float(fabric.global_rank)))
    return fabric.strategy


def as_srun_would():
    """Slurm's variables in place of the launcher's."""
    rank = os.environ.pop("RANK")
    for name in ("LOCAL_RANK", "WORLD_SIZE", "CCL_LOCAL_RANK"):
        os.environ.pop(name, None)
    os.environ.update(SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_NODEID="0", SLURM_NNODES="1")
    os.environ.update(SLURM_NTASKS=str(DEVICES), SLURM_NTASKS_PER_NODE=str(DEVICES))


def strategy_object(package_name, kind, hook_calls):
    strategies = import_module(f"{package_name}.strategies")
    if kind == "slurm_ccl_unused":
        as_srun_would()
        slurm = import_module(f"{package_name}.plugins.environments").SLURMEnvironment()
        return strategies.DDPStrategy(
            cluster_environment=slurm, process_group_backend="ccl", find_unused_parameters=True
        )
    if kind == "own_class_with_hook":

        class Mine(ds_xpu.lightning.for_xpu(strategies.DDPStrategy)):
            pass

        def hook(group, bucket):
            hook_calls.append(bucket.index())
            return allreduce_hook(group, bucket)

        return Mine(ddp_comm_hook=hook)
    if kind == "object_stage_2":
        return strategies.DeepSpeedStrategy(stage=2, process_group_backend="ccl")
    return kind


@mock.patch.dict(os.environ)
def fit(package_name, strategy, precision, devices=DEVICES):
    hook_calls = []
    network = Network(with_unused_layer="unused" in strategy)
    options = {
        "accelerator": "xpu",
        "devices": devices,
        "precision": precision,
        "strategy": strategy_object(package_name, strategy, hook_calls),
    }
    run = fit_with_fabric if "fabric" in package_name else fit_with_trainer
    used = run(import_module(package_name), network, options)
    precision_plugin = used.precision if "fabric" in package_name else used.precision_plugin
    scaler = getattr(precision_plugin, "scaler", None)
    return network.seen | {
        "backend": torch.distributed.get_backend() if torch.distributed.is_initialized() else None,
        "stage": getattr(getattr(used, "model", None), "zero_optimization_stage", lambda: None)(),
        "oneccl_rank": os.environ.get("CCL_LOCAL_RANK"),
        "hook_calls": len(hook_calls),
        "loss_scale": scaler.get_scale() if scaler else 1,
    }


run_scenarios({str(case): partial(fit, *case) for case in json.loads(sys.argv[1])})
