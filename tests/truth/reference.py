"""The truth: plain torch in one process, over the whole batch. It owes DeepSpeed nothing."""

import torch
from torch.func import functional_call

from tests.truth.model import Model, batch

# With so large an eps, an update grows with its gradient, which Adam would otherwise hide.
ADAM = {"lr": 0.3, "betas": (0.5, 0.9), "eps": 1.0, "weight_decay": 0.1}
SGD = {"lr": 0.1, "momentum": 0.5, "weight_decay": 0.1}
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Reference:
    def __init__(self, spec, config, ranks):
        self.model = Model(spec | {"checkpoints": None})
        self.config, self.ranks = config, ranks
        self.dtype = DTYPES[config["precision"][:4]]
        self.new_optimizer()

    def new_optimizer(self):
        name = self.config["optimizer"]
        kind = {"SGD": torch.optim.SGD, "Adam": torch.optim.Adam}.get(name, torch.optim.AdamW)
        self.optimizer = kind(self.model.groups(), **(SGD if name == "SGD" else ADAM))

    def weights(self):
        return {name: param.detach().clone() for name, param in self.model.named_parameters()}

    def loss(self, indexes, ranks):
        rounded = {
            name: param + (param.to(self.dtype).float() - param).detach()
            for name, param in self.model.named_parameters()
        }
        width = self.model.spec["width"]
        batches = {i: torch.cat([batch(width, rank, i) for rank in ranks]) for i in indexes}
        return sum(functional_call(self.model, rounded, (x, i)) for i, x in batches.items())

    def step(self, indexes):
        # As under DDP, a parameter that no rank used has a gradient of zero.
        trained = [param for param in self.model.parameters() if param.requires_grad]
        for param in trained:
            param.grad = torch.zeros_like(param)
        (self.loss(indexes, range(self.ranks)) / self.config["accumulation"]).backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, self.config["clipping"] or float("inf"))
        self.optimizer.step()
        return float(norm)
