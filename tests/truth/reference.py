"""The truth: plain torch in one process, over every rank's batches. It owes DeepSpeed nothing.

It has masters and an optimizer of its own. Its gradients are taken at the job's weights, so that
the difference of one rounding does not grow from step to step.
"""

import torch

from tests.truth.model import Model, batch

# With so large an eps, an update grows with its gradient, which Adam would otherwise hide.
ADAM = {"lr": 0.3, "betas": (0.5, 0.9), "eps": 1.0, "weight_decay": 0.1}
SGD = {"lr": 0.1, "momentum": 0.5, "weight_decay": 0.1}
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Reference:
    def __init__(self, spec, config, ranks):
        self.model = Model(spec).draw_weights(0)
        self.config, self.ranks = config, ranks
        self.dtype = DTYPES[config["precision"][:4]]
        self.masters = dict(self.model.named_parameters())
        self.moved = dict.fromkeys(self.masters, 0.0)  # the length of each tensor's path
        self.frozen = set()  # since the optimizer was made
        self.new_optimizer()

    def new_optimizer(self):
        name = self.config["optimizer"]
        kind = {"SGD": torch.optim.SGD, "Adam": torch.optim.Adam}.get(name, torch.optim.AdamW)
        self.optimizer = kind(self.model.groups(), **(SGD if name == "SGD" else ADAM))

    def set_masters(self, weights):
        for name, values in weights.items():
            self.masters[name].data.copy_(values)

    def at(self, weights):
        """A model with these weights, in their own types."""
        model = Model(self.model.spec | {"checkpoints": None})
        for name, param in model.named_parameters():
            param.data = weights[name].clone()
        return model

    def loss(self, model, rank, index):
        return model(batch(self.model.spec["width"], rank, index), rank, index)

    def step(self, weights, indexes, factors=None):
        """`factors` scale the named gradients. Returns the norm."""
        # ZeRO gives a parameter that no rank used a gradient of zero.
        trained = {name: param for name, param in self.masters.items() if param.requires_grad}
        for param in trained.values():
            param.grad = torch.zeros_like(param)
        model, share = self.at(weights), self.config["accumulation"] * self.ranks
        for rank, index in ((rank, index) for rank in range(self.ranks) for index in indexes):
            model.zero_grad()
            self.loss(model, rank, index).backward()
            for name, param in model.named_parameters():
                if name in trained and name not in self.frozen and param.grad is not None:
                    trained[name].grad += param.grad.float() * (factors or {}).get(name, 1) / share
        before = {name: param.detach().clone() for name, param in trained.items()}
        limit = self.config["clipping"] or float("inf")
        norm = torch.nn.utils.clip_grad_norm_(trained.values(), limit)
        self.optimizer.step()
        for name, param in trained.items():
            self.moved[name] += float((param.detach() - before[name]).norm())
        self.set_masters({name: before[name] for name in self.frozen})
        return float(norm)
