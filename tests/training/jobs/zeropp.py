"""On two nodes: the planned runs of the example, then closer looks at what ZeRO++ does."""

from functools import partial

import deepspeed
import deepspeed.comm as dist
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.inference.quantization.quantization import _init_group_wise_weight_quantization
from deepspeed.utils import safe_get_full_grad

from ds_xpu.runtime.kernels import launch_counts
from tests.rigs.worker import run_scenarios
from tests.training.example_runs import CONFIGS
from tests.training.jobs.example import planned_runs, train
from tests.training.jobs.start import start_distributed
from tests.training.jobs.traffic import Payload, Wire

GPT2_ROWS = 50257


class GivenGradient(torch.nn.Embedding):
    def forward(self, gradient):
        return (self.weight * gradient).float().sum()


def embedding_average(dtype, magnitude):
    """How the quantized average of the ranks' gradients compares with the true one."""
    torch.manual_seed(0)
    shared, *own = torch.randn(1 + dist.get_world_size(), GPT2_ROWS, 16)
    gradients = (shared + torch.stack(own)) * magnitude
    model = GivenGradient(*shared.shape)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "AdamW"},
        dtype: {"enabled": True} | ({"loss_scale": 1} if dtype == "fp16" else {}),
        "zero_optimization": {
            "stage": 3,
            "reduce_bucket_size": 4096,
            "zero_quantized_gradients": True,
        },
    }
    engine, *_ = deepspeed.initialize(model=model, config=config)
    launches_before = launch_counts().copy()
    engine.backward(engine(gradients[dist.get_rank()].to(engine.device)))
    found, true = safe_get_full_grad(model.weight).cpu() / magnitude, gradients.mean(0) / magnitude
    engine.destroy()
    return {
        "kernels": launch_counts() - launches_before,
        "gain": ((found * true).sum() / true.square().sum()).item(),
        "error": ((found - true).norm() / true.norm()).item(),
        "worst_row": (found - true).square().mean(1).sqrt().max().item(),
    }


def traffic(config):
    """This rank's bytes to other nodes in one step of the example, at its default size."""
    options = train.parse_options([f"--deepspeed_config={config}"])
    engine = train.start_engine(options)
    step = partial(train.train_step, engine, train.Corpus(None, options.context))
    # The first steps record the order of the modules, and prefetch differently.
    step()
    step()
    wire = Wire()
    before = wire.bytes_sent()
    with Payload() as payload:
        step()
    dist.barrier()
    sent = wire.bytes_sent() - before
    engine.destroy()
    return {"payload": payload.bytes, "wire": sent}


@torch.no_grad()
def quantized_inference(bits):
    torch.manual_seed(0)
    device = get_accelerator().current_device_name()
    model = torch.nn.Sequential(torch.nn.Embedding(64, 64), torch.nn.Linear(64, 32))
    model.to(device, torch.half)
    tokens = torch.arange(64, device=device)
    exact = model(tokens).float()

    layer = {"num_bits": bits, "group_size": 32, "group_dim": 1, "symmetric": False}
    config = {"weight_quantization": {"post_init_quant": {"0": layer, "1": layer}}}
    _init_group_wise_weight_quantization(model, config)
    launches_before = launch_counts().copy()
    error = (model(tokens) - exact).norm() / exact.norm()
    return {"kernels": launch_counts() - launches_before, "error": error.item()}


start_distributed()
run_scenarios(
    {
        **planned_runs(),
        "average bf16": partial(embedding_average, "bf16", 1.0),
        "average fp16": partial(embedding_average, "fp16", 1.0),
        "average small bf16": partial(embedding_average, "bf16", 1e-9),
        "traffic zero3": partial(traffic, CONFIGS / "zero3.json"),
        "traffic zeropp": partial(traffic, CONFIGS / "zeropp.json"),
        "inference 4": partial(quantized_inference, 4),
        "inference 8": partial(quantized_inference, 8),
    }
)
