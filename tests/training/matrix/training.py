"""Trains one case of the matrix on this rank, and notes the evidence of how it was done."""

from functools import partial
from pathlib import Path

import deepspeed
import deepspeed.comm as dist
import torch
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.pipe import PipelineModule, TiedLayerSpec

from ds_xpu.runtime.kernels import launch_counts
from examples.gpt import next_token_loss
from tests.training.matrix.cases import OVERFLOW_STEP, STEPS
from tests.training.matrix.problem import WIDTH, make_model, micro_batches


class Experts(MoE):
    def forward(self, hidden):
        return super().forward(hidden)[0]


def with_experts(model):
    ranks = dist.get_world_size()
    block = model[1]
    block.mlp = Experts(WIDTH, block.mlp, 2 * ranks, ranks, drop_tokens=False, use_rts=False)
    # Experts start as copies, and routing to the wrong copy would go unseen.
    torch.manual_seed(dist.get_rank())
    for weight in block.mlp.deepspeed_moe.experts.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    return model


def built_partitioned(case, config):
    with deepspeed.zero.Init(config_dict_or_path=config):
        model = make_model(case)
    assert all(weight.numel() < weight.ds_numel for weight in model.parameters())
    # zero.Init drew the weights from the device's generator, and the reference from the CPU's.
    with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
        model.load_state_dict(make_model(case).state_dict())
    return model


def with_tied_ends(model):
    """The output layer is the embedding, so the first and last stages both hold it."""
    tied = partial(TiedLayerSpec, "tokens", torch.nn.Embedding, model[-1].out_features, WIDTH)
    return [tied(), *list(model)[1:-1], tied(forward_fn=lambda tokens, x: x @ tokens.weight.T)]


def start_engine(case, config):
    model = built_partitioned(case, config) if case.model == "zero.Init" else make_model(case)
    if case.model == "checkpointed":
        deepspeed.checkpointing.configure(None, deepspeed_config=config)
        model[1].forward = partial(deepspeed.checkpointing.checkpoint, model[1].forward)
    if case.model.endswith("pipeline"):
        layers = with_tied_ends(model) if case.model == "tied pipeline" else list(model)
        model = PipelineModule(
            layers, dist.get_world_size(), loss_fn=next_token_loss, partition_method="uniform"
        )
    if case.model == "moe":
        model = with_experts(model)
    groups = [{"params": list(model.parameters()), "name": "all"}]
    if case.model == "moe":
        groups = split_params_into_different_moe_groups_for_optimizer(groups)
    return deepspeed.initialize(model=model, model_parameters=groups, config=config)[0]


def train_step(engine, case, step):
    if case.model.endswith("pipeline"):
        return engine.train_batch(iter(micro_batches(case, step, replica=0))).item()
    # On one rank alone, so that the others have to learn of it.
    overflows = case.dtype == "fp16" and step == OVERFLOW_STEP and dist.get_rank() == 0
    total = 0
    for inputs, targets in micro_batches(case, step, dist.get_rank()):
        loss = next_token_loss(engine(inputs.to(engine.device)), targets.to(engine.device))
        engine.backward(loss * 1e9 if overflows else loss)
        engine.step()
        total += loss.item()
    return total / case.accumulation


def train_case(case, nvme_path):
    engine = start_engine(case, case.config(nvme_path))
    block_passes = []
    if case.model == "checkpointed":
        engine.module[1].mlp.register_forward_hook(lambda *_: block_passes.append(1))

    launches_before = launch_counts().copy()
    losses = [train_step(engine, case, step) for step in range(STEPS)]
    evidence = {
        "losses": losses,
        "device": engine.device.type,
        "kernels": sorted(launch_counts() - launches_before),
        "optimizer": type(engine.basic_optimizer).__name__,
        "skipped_steps": engine.skipped_steps,
        "loss_scale": engine.optimizer.loss_scale if case.dtype == "fp16" else None,
        "block_passes": len(block_passes),
        "swapped": sorted(
            {file.relative_to(nvme_path).parts[1] for file in Path(nvme_path).rglob("*.swp")}
        ),
    }
    engine.destroy()
    return evidence
