"""A tiny model that others wrote, with inputs and a loss."""

import copy
import random
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy
import torch


class NotTiny(Exception):
    """No rule gives a small model that trains in plain torch."""


@dataclass
class Subject:
    model: torch.nn.Module
    inputs: Callable[[], dict]  # draws a batch from torch's generator
    checkpoint: Callable[[torch.nn.Module], None] | None = None  # turns activation checkpoints on

    def copy(self, checkpoints=False):
        model = copy.deepcopy(self.model).train()
        if checkpoints:
            self.checkpoint(model)
        return model

    def loss(self, call, seed, device="cpu"):
        """The model's own loss if it has one, and a little of every other output."""
        for seeder in (torch.manual_seed, numpy.random.seed, random.seed):
            seeder(seed)
        inputs = {k: v.to(device) if torch.is_tensor(v) else v for k, v in self.inputs().items()}
        torch.manual_seed(seed)  # so that dropout draws alike on the CPU and on an XPU
        terms = []
        for output in _tensors(call(**inputs)):
            if output.requires_grad and output.numel():
                weights = torch.arange(output.numel(), device=device).cos()
                values = output.flatten().float()
                values = values if len(values) == 1 else values.clamp(-1e4, 1e4).tanh()
                terms.append((values * weights).sum() / len(values) ** 0.5)
        return sum(terms)

    def check_trains(self, checkpoints=False):
        model = self.copy(checkpoints)
        self.loss(model, 0).backward()
        grads = [param.grad for param in model.parameters() if param.grad is not None]
        if not all(grad.isfinite().all() for grad in grads) or not any(map(torch.any, grads)):
            raise ArithmeticError("the gradients are all zero, or not finite")

    def with_checkpoints(self, checkpoint):
        """The same, with activation checkpoints if the model trains with them."""
        found = Subject(self.model, self.inputs, checkpoint)
        with suppress(Exception):
            found.check_trains(checkpoints=True)
            return found
        return self


def _tensors(value):
    if torch.is_tensor(value):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(each)
