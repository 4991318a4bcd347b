"""A small model with every kind of parameter that ZeRO has got wrong. It computes in fp32."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

MICRO_BATCH = 4


class OutOfMemory(RuntimeError):
    pass


class Layer(nn.Linear):
    def forward(self, x):
        bias = None if self.bias is None else self.bias.float()
        return torch.tanh(nn.functional.linear(x, self.weight.float(), bias))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = Layer(width, width + 3), Layer(width + 3, width, bias=False)

    def forward(self, x):
        return x + self.down(self.up(x))


class Model(nn.Module):
    def __init__(self, spec, seed=0):
        super().__init__()
        self.spec, width = spec, spec["width"]
        self.first = Layer(width, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(spec["layers"]))
        for name in ("frozen", "unused", "sometimes", "adapter"):
            setattr(self, name, Layer(width, width) if spec[name] else None)
        self.last = Layer(width, width)
        random = torch.Generator().manual_seed(seed)
        for param in self.parameters():  # values that every precision holds exactly
            param.data = (
                (torch.randn(param.shape, generator=random) / width**0.5).bfloat16().float()
            )
        if spec["tied"]:
            self.last.weight = self.first.weight
        if spec["frozen"]:
            self.frozen.requires_grad_(False)
            self.blocks[0].up.bias.requires_grad_(False)

    def forward(self, x, index, fails=False):
        x = self.first(x)
        if fails:
            x.register_hook(_run_out_of_memory)
        for block in [*self.blocks, *self.blocks[: self.spec["twice"]]]:
            if kind := self.spec["checkpoints"]:
                x = checkpoint(block, x, use_reentrant=kind == "reentrant")
            else:
                x = block(x)
        for layer in (self.frozen, self.adapter, self.sometimes if index % 2 else None):
            if layer is not None:
                x = x + layer(x)
        return (self.last(x) - 0.5).square().mean() * self.spec["width"] ** 0.5

    def groups(self):
        params, kind = list(self.parameters()), self.spec["groups"]
        if kind == "one":
            return [{"params": params}]
        frozen = [param for param in params if not param.requires_grad]
        trained = [param for param in params if param.requires_grad]
        groups = [{"params": trained[:-2]}, {"params": trained[-2:], "weight_decay": 0.0}]
        first = {"two": [], "an empty one first": [[]], "a frozen one first": [frozen]}[kind]
        return [{"params": each, "weight_decay": 0.9} for each in first] + groups


def _run_out_of_memory(grad):
    raise OutOfMemory


def batch(width, rank, index):
    return torch.randn(
        MICRO_BATCH, width, generator=torch.Generator().manual_seed(9 * index + rank)
    )
