"""A script for CUDA that trains with DDP and then with DeepSpeed."""

import os

import deepspeed
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import distribute_tensor

from tests.rigs.worker import report

rank = int(os.environ["LOCAL_RANK"])
torch.cuda.set_device(rank)
dist.init_process_group(backend="nccl")
device = torch.device(f"cuda:{rank}" if torch.cuda.is_available() else "cpu")
torch.manual_seed(0)
x = torch.randn(8, 8).cuda(non_blocking=True) + rank

model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1).to(device), device_ids=[rank])
with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
    output = model(x)
output.sum().backward()

config = {
    "train_micro_batch_size_per_gpu": 8,
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
    "zero_optimization": {"stage": 3},
}
layer = nn.Linear(8, 1)
engine = deepspeed.initialize(model=layer, model_parameters=layer.parameters(), config=config)[0]
losses = []
for _ in range(5):
    losses.append(engine(x).square().mean())
    engine.backward(losses[-1])
    engine.step()
deepspeed.init_distributed("nccl")
mesh = init_device_mesh("cuda", (dist.get_world_size(),))
assert distribute_tensor(torch.ones(4), mesh).to_local().is_xpu
report(
    {
        "backend": dist.get_backend(dist.new_group(backend="nccl")),
        "output": [output.is_xpu, output.device.index, str(output.dtype)],
        "gradient": model.module.weight.grad.tolist(),
        "wrapper": type(engine.optimizer).__module__,
        "losses": [loss.item() for loss in losses],
    }
)
