"""A model whose gradients the test dictates, so that two steps get the very same ones."""

import math
from contextlib import contextmanager

import deepspeed
import deepspeed.comm as dist
import torch
from pytest import MonkeyPatch
from torch import nn

import ds_xpu.optim
from tests.rigs.worker import notices
from tests.training.matrix.cases import OPTIMIZERS

# Odd sizes, so that partitions cut through tensors and need padding.
SHAPES = {
    "wide": (37, 5),
    "one": (1,),
    "frozen": (9,),
    "long": (1031,),
    "unused": (7,),
    "end": (3,),
}
TRAINED = [name for name in SHAPES if name != "frozen"]
BF16_MASTERS = {"bf16_master_weights_and_grads": True, "bf16_optimizer_states": True}


class Toy(nn.Module):
    def __init__(self, shapes=SHAPES):
        super().__init__()
        random = torch.Generator().manual_seed(0)
        for name, shape in shapes.items():
            weight = nn.Parameter(torch.randn(shape, generator=random), name != "frozen")
            self.register_parameter(name, weight)
        self.shapes = shapes

    def forward(self, gradients):
        terms = ((getattr(self, name).float() * gradients[name]).sum() for name in gradients)
        return sum(terms)


def exact_in_ninths(values):
    """Nearby values whose mean over three ranks and three micro batches is exact in bf16.

    Stock divides before it sums and we sum first, so other values would round differently, and
    the two steps would not get the same gradients.
    """
    return (values * 3).round().clamp(-9, 9) * 9 / 32


def gradients(shapes, seed, event=1.0, rank=None):
    """`event` is their size, or a value that is not finite, which only the last rank gets."""
    rank = dist.get_rank() if rank is None else rank
    random = torch.Generator().manual_seed(1000 * seed + rank)
    size = event if math.isfinite(event) else 1.0
    made = {name: torch.randn(shape, generator=random) for name, shape in shapes.items()}
    if dist.is_initialized() and dist.get_world_size() == 3 and size:
        made = {name: exact_in_ninths(values) for name, values in made.items()}
        size = 2.0 ** round(math.log2(size))
    made = {name: values * size for name, values in made.items()}
    if not math.isfinite(event) and rank == dist.get_world_size() - 1:
        next(iter(made.values())).view(-1)[-1] = event
    return {name: value for name, value in made.items() if name not in ("frozen", "unused")}


def backward(engine, values):
    engine.backward(engine({name: value.to(engine.device) for name, value in values.items()}))


def train(engine, step, event=1.0):
    for micro_step in range(engine.gradient_accumulation_steps()):
        backward(engine, gradients(engine.module.shapes, 10 * step + micro_step, event))
        engine.step()


def config(stage, dtype, optimizer="AdamW", *, zero=None, bf16=None, params=None, **rest):
    scaling = {"initial_scale_power": 4, "hysteresis": 1, "loss_scale_window": 2}
    options = OPTIMIZERS.get(optimizer, OPTIMIZERS["AdamW"]) | (params or {})
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 1.0,
        **({"optimizer": {"type": optimizer, "params": options}} if optimizer else {}),
        "bf16": {"enabled": dtype == "bf16", **(bf16 or {})},
        "fp16": {"enabled": dtype == "fp16", **scaling},
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 512,
            "stage3_param_persistence_threshold": 10,
            **(zero or {}),
        },
        **rest,
    }


@contextmanager
def choosing(fused):
    """Yields what ds_xpu logs meanwhile."""
    with notices() as lines, MonkeyPatch.context() as patch:
        patch.setenv("DS_XPU_FUSED_STEP", str(int(fused)))
        yield lines


def start(config, fused=True, client=None, model=None, two_groups=True, **options):
    """`client` is an optimizer's class, or its name in ds_xpu.optim."""
    model = model or Toy()
    weights = list(model.parameters())
    groups = [{"params": weights}]
    if two_groups:
        groups = [{"params": weights[:-2]}, {"params": weights[-2:], "lr": 0.005}]
    if client:
        kind = getattr(ds_xpu.optim, client) if isinstance(client, str) else client
        options["optimizer"] = kind(groups, **OPTIMIZERS["AdamW"])
    with choosing(fused) as lines:
        engine = deepspeed.initialize(
            model=model, model_parameters=groups, config=config, **options
        )
    engine[0].logged = lines
    return engine[0]
