"""Trains `deepspeed.linear`'s LoRA layer on quantized weights, to undo a change of low rank."""

import copy

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.linear import LoRAConfig, OptimizedLinear, QuantizationConfig

from ds_xpu.runtime.kernels import launch_counts
from tests.rigs.ops import randn

WIDTH = 64
BASE = randn(WIDTH, WIDTH, dtype=torch.bfloat16) / 8
WANTED = BASE + (randn(WIDTH, 2, seed=1) @ randn(2, WIDTH, seed=2) / 16).bfloat16()
CONFIG = {
    "train_micro_batch_size_per_gpu": 32,
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000},
}


def pretrained_layer(bits=8, **lora):
    torch.manual_seed(0)
    layer = OptimizedLinear(
        WIDTH,
        WIDTH,
        lora_config=LoRAConfig(lora_r=4, lora_alpha=4, **lora),
        quantization_config=QuantizationConfig(q_bits=bits, group_size=128),
    )
    model = torch.nn.ModuleDict({"q_proj": layer})
    model.load_state_dict({"q_proj.weight": BASE}, strict=False)
    return layer


def train(bits, shards):
    before, layer = launch_counts(), pretrained_layer(bits, base_weight_sharding=shards)
    trainable = [p for p in layer.parameters() if p.requires_grad]
    engine, *_ = deepspeed.initialize(model=layer, model_parameters=trainable, config=CONFIG)
    codes, losses = layer.weight.data.clone(), []
    for step in range(40):
        x = randn(32, WIDTH, seed=10 + 2 * step + engine.global_rank, dtype=torch.bfloat16)
        loss = (engine(x.to(engine.device)) - (x @ WANTED.T).to(engine.device)).square().mean()
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return {
        "losses": losses,
        "bytes": layer.weight.nbytes,
        "unchanged": torch.equal(layer.weight.data, codes),
        "kernels": list(launch_counts() - before),
    }


def move():
    layer = copy.deepcopy(pretrained_layer())
    layer = layer.xpu() if get_accelerator().device_name() == "xpu" else layer.to("cpu")
    error = (layer.weight.dequantized().cpu() - BASE).norm() / BASE.norm()
    return [str(layer.weight.dtype), error.item()]
