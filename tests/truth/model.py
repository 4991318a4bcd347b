"""A small model with every kind of parameter and graph that ZeRO has got wrong.

It computes in its weights' own type, so the backward pass reads the weights themselves.
"""

from contextlib import nullcontext

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

MICRO_BATCH = 4


def saved_on_host():
    from ds_xpu.zero.offload import activations

    activations.LEAST_BYTES = 0
    return activations.saved_on_host()


class OutOfMemory(RuntimeError):
    pass


class Layer(nn.Linear):
    def forward(self, x):
        return torch.tanh(super().forward(x.to(self.weight.dtype))).to(x.dtype)


class Stashing(torch.autograd.Function):
    """Keeps the parameter on `ctx`, where autograd does not see it."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.x, ctx.weight = x, weight
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        return grad @ ctx.weight.T, ctx.x.T @ grad


class Marked(torch.autograd.Function):
    """Reads an attribute of the parameter that it saved, as TRL's loss does."""

    @staticmethod
    def forward(ctx, x, weight):
        weight.mark = 1
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight.T * weight.mark, x.T @ grad


class Block(nn.Module):
    def __init__(self, width, graph):
        super().__init__()
        self.graph, self.side_loss = graph, 0
        self.up, self.down = Layer(width, width + 3), Layer(width + 3, width, bias=False)
        self.square = nn.Parameter(torch.empty(width, width))

    def forward(self, x, context, drops):
        if drops:
            return x, context
        y = x + self.down(self.up(x + context))
        y = y + (Stashing.apply(x, self.square) if "stash" in self.graph else x @ self.square) / 4
        if "collective" in self.graph and x.is_xpu:  # as SyncBatchNorm's
            torch.distributed.all_reduce(x.detach().clone())
        if "side loss" in self.graph:
            self.side_loss = (x @ self.square).float().square().mean() / 8
        return y, context


class Table(nn.Embedding):
    def forward(self, shared):
        shared["view"] = self.weight[MICRO_BATCH:]
        return self.weight[:MICRO_BATCH] / 2, self.weight.detach()[MICRO_BATCH:]


class Field(nn.Module):
    """Its output is a gradient, as in a model of forces."""

    def __init__(self, width, way):
        super().__init__()
        self.way, self.weight = way, nn.Parameter(torch.empty(width, width))

    def energy(self, x):
        return torch.tanh(x @ self.weight).sum()

    def forward(self, x):
        if self.way == "torch.func":
            return torch.func.grad(self.energy)(x) / 4
        with torch.enable_grad():
            x = x if x.requires_grad else x.detach().requires_grad_()
            return torch.autograd.grad(self.energy(x), x, create_graph=True)[0] / 4


class Body(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.spec, width, graph = spec, spec["width"], spec["graph"]
        self.first = Layer(width, width)
        self.blocks = nn.ModuleList(Block(width, graph) for _ in range(spec["layers"]))
        for name in ("frozen", "unused", "sometimes", "adapter", "one_rank"):
            setattr(self, name, Layer(width, width) if spec[name] else None)
        self.table = Table(2 * MICRO_BATCH, width) if "views" in graph else None
        self.embedding = nn.Embedding(2 * MICRO_BATCH, width) if "embedding" in graph else None
        way = next((each for each in ("autograd.grad", "torch.func") if each in graph), None)
        self.field = Field(width, way) if way else None
        if "own weights" in graph:
            self.own = nn.Parameter(torch.empty(width, width))
            self.own_frozen = nn.Parameter(torch.empty(width, width), requires_grad=False)
        self.last = Layer(width, width)

    def forward(self, x, rank, index, fails):
        graph, shared = self.spec["graph"], {}
        x = self.first(x)
        if fails:
            x.register_hook(_run_out_of_memory)
        if self.embedding:
            x = x + self.embedding(torch.arange(MICRO_BATCH, device=x.device) + index % 3)
        if "own weights" in graph:
            x = x + (x @ self.own_frozen + x @ self.own.detach()) / 4
        context = x / 2
        if self.table:
            context, detached = self.table(shared)
        for place, block in enumerate([*self.blocks, *self.blocks[: self.spec["twice"]]]):
            arguments = x, context, "layer drop" in graph and (index + place) % 3 == 0
            block.side_loss = 0
            if kind := self.spec["checkpoints"]:
                with saved_on_host() if kind == "offloaded" and x.is_xpu else nullcontext():
                    x, context = checkpoint(block, *arguments, use_reentrant=kind == "reentrant")
            else:
                x, context = block(*arguments)
        if self.table:
            x = x * (1 + shared["view"] + detached) / 2
        sometimes = self.sometimes if index % 2 else None
        for layer in (self.frozen, self.adapter, sometimes, None if rank else self.one_rank):
            x = x if layer is None else x + layer(x)
        x = x + self.field(x) if self.field else x
        return self.last(x + Marked.apply(x, self.own) / 4 if "own weights" in graph else x)


class Model(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.spec, self.body = spec, Body(spec)
        if spec["tied"]:
            self.body.last.weight = self.body.first.weight
        if spec["frozen"]:
            self.body.frozen.requires_grad_(False)
            self.body.blocks[0].up.bias.requires_grad_(False)

    def draw_weights(self, seed):
        """Values that every precision holds exactly."""
        random = torch.Generator().manual_seed(seed)
        for param in self.parameters():
            values = torch.randn(param.shape, generator=random) / self.spec["width"] ** 0.5
            param.data.copy_(values.bfloat16().float().clamp(-2, 2).half())
        return self

    def forward(self, x, rank, index, fails=False):
        y = self.body(x.to(self.body.first.weight.dtype), rank, index, fails).float()
        side = sum(block.side_loss for block in self.body.blocks)
        return (y - 0.5).square().mean() * self.spec["width"] ** 0.5 + side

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
        MICRO_BATCH, width, generator=torch.Generator().manual_seed(99 * index + rank)
    )
