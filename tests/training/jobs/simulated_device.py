"""Uses the simulated device rightly and wrongly, on two ranks."""

import os

import torch
import torch.distributed as dist

from tests.rigs.simulated_xpu.devices import set_fp64
from tests.rigs.worker import run_scenarios


def error_of(action):
    try:
        action()
    except RuntimeError as error:
        return str(error)
    return "no error"


def card():
    return [torch.xpu.device_count(), torch.xpu.get_device_properties().uuid.int]


def gradients():
    def gradient(device):
        torch.manual_seed(0)
        layer = torch.nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0).to(device)
        layer(torch.randn(3, 2, 8).to(device))[..., 0].sum().backward()
        return layer.linear1.weight.grad

    on_device = gradient("xpu")
    return [on_device.device.type, (on_device.cpu() - gradient("cpu")).abs().max().item()]


def memory():
    before = torch.xpu.memory_allocated()
    doubled = torch.ones(1024, device="xpu") * 2
    held = torch.xpu.memory_allocated() - before
    del doubled
    return [held, torch.xpu.memory_allocated() - before]


def all_reduce():
    total = torch.full([2], dist.get_rank() + 1.0, device="xpu")
    dist.all_reduce(total)
    return total.tolist()


def misuse():
    ones = torch.ones(2, device="xpu")
    errors = {
        "mixed devices": error_of(lambda: ones + torch.ones(2)),
        "too much memory": error_of(lambda: torch.empty(1 << 28, device="xpu")),
        "cpu collective": error_of(lambda: dist.all_reduce(torch.ones(2))),
    }
    set_fp64(False)
    return errors | {"fp64": error_of(ones.double)}


torch.xpu.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("xccl")
run_scenarios({job.__name__: job for job in (card, gradients, memory, all_reduce, misuse)})
