"""Each case's training in one process of plain torch, with fp32 master weights."""

import torch
from torch.nn.utils import clip_grad_norm_, parameters_to_vector, vector_to_parameters

from examples.gpt import next_token_loss
from tests.training.matrix.cases import OPTIMIZERS, OVERFLOW_STEP, STEPS
from tests.training.matrix.problem import DTYPES, make_model, micro_batches


class Lion(torch.optim.Optimizer):
    def __init__(self, parameters, **options):
        super().__init__(parameters, options)

    def step(self):
        lr, (beta1, beta2), decay = map(self.defaults.get, ("lr", "betas", "weight_decay"))
        for weight in self.param_groups[0]["params"]:
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            weight -= lr * (weight.grad.lerp(momentum, beta1).sign() + decay * weight)
            momentum.lerp_(weight.grad, 1 - beta2)


class Lamb(torch.optim.Optimizer):
    """DeepSpeed's variant, which corrects the step size for bias and not the moments."""

    def __init__(self, parameters, **options):
        super().__init__(parameters, options)
        self.steps = 0

    def step(self):
        options = self.defaults
        beta1, beta2 = options["betas"]
        self.steps += 1
        step_size = options["lr"] * (1 - beta2**self.steps) ** 0.5 / (1 - beta1**self.steps)
        for weight in self.param_groups[0]["params"]:
            mean, square = self.state[weight].setdefault("moments", torch.zeros(2, len(weight)))
            mean.lerp_(weight.grad, 1 - beta1)
            square.lerp_(weight.grad.square(), 1 - beta2)
            update = mean / (square.sqrt() + options["eps"]) + options["weight_decay"] * weight
            trust = (weight.norm() / update.norm()).clamp(
                options["min_coeff"], options["max_coeff"]
            )
            weight -= step_size * (trust if weight.any() and update.any() else 1) * update


def make_optimizer(case, masters):
    options = {k: v for k, v in OPTIMIZERS[case.optimizer].items() if k != "adam_w_mode"}
    ours = {"Lion": Lion, "Lamb": Lamb}.get(case.optimizer)
    return (ours or getattr(torch.optim, case.optimizer))(masters, **options)


def reference_losses(case, replicas):
    model = make_model(case).to(DTYPES[case.dtype])
    weights = list(model.parameters())
    flat = parameters_to_vector(weights).detach().float()
    # Under ZeRO an optimizer sees one flat partition per rank, which changes Lamb's trust ratio.
    masters = flat.chunk(replicas) if case.stage else flat.split([w.numel() for w in weights])
    optimizer = make_optimizer(case, masters)

    def update(gradient):
        for master, part in zip(masters, gradient.split([len(m) for m in masters]), strict=True):
            master.grad = part
        if case.clipping:
            clip_grad_norm_(masters, case.clipping)
        optimizer.step()

    history = []
    for step in range(STEPS):
        batches = [batch for r in range(replicas) for batch in micro_batches(case, step, r)]
        losses = [next_token_loss(model(inputs), targets) for inputs, targets in batches]
        history.append(torch.stack(losses).mean().item())
        if case.dtype == "fp16" and step == OVERFLOW_STEP:
            continue
        gradients = [parameters_to_vector(torch.autograd.grad(loss, weights)) for loss in losses]
        update(torch.stack(gradients).float().mean(0))
        vector_to_parameters(flat.to(DTYPES[case.dtype], copy=True), weights)
    return history
