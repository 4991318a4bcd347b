"""Fused Adam and AdamW."""

import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from ds_xpu.ops.checks import FLOAT_NAMES
from ds_xpu.ops.dispatch import run
from ds_xpu.ops.factors import AdamFactors, bias_corrections, blend_weights
from ds_xpu.ops.fallback import optimizers as fallback
from ds_xpu.ops.tensor_lists import TensorLists
from ds_xpu.ops.tiles import plan_tiles
from ds_xpu.runtime import kernels

_FACTORS = struct.Struct("9f I")
# By element size. 16-bit packs take more arithmetic, which a longer tile overlaps with loads.
_PACKS_PER_ITEM = {4: 1, 2: 2}


def adam_step(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    *,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    step: int,
    weight_decay: float = 0.0,
    decoupled: bool = True,
    bias_correction: bool = True,
    rounding_seeds: Sequence[int] | None = None,
) -> None:
    """Updates parameters and moments in place, in one launch. `decoupled` makes it AdamW.

    `rounding_seeds`, one for each bf16 parameter, turns on stochastic rounding.
    """
    tensors = TensorLists(params=params, grads=grads, exp_avgs=exp_avgs, exp_avg_sqs=exp_avg_sqs)
    weights = blend_weights(betas)
    c1, c2 = bias_corrections(betas, step, bias_correction)
    decays = (0.0, lr * weight_decay) if decoupled else (weight_decay, 0.0)
    factors = AdamFactors(*weights, lr / c1, c2**-0.5, eps, *decays, int(step) % 2**32)
    if params:
        run(_launch, fallback.adam, tensors, factors, _checked_seeds(rounding_seeds, tensors))
        tensors.mark_written()


def _checked_seeds(seeds: Sequence[int] | None, tensors: TensorLists) -> list[int] | None:
    if seeds is None:
        return None
    if tensors.dtype != torch.bfloat16:
        raise TypeError(f"rounding_seeds is for bf16, but the parameters are {tensors.dtype}")
    if len(seeds) != len(tensors.params):
        raise ValueError(f"there are {len(seeds)} rounding_seeds for {len(tensors.params)} params")
    return [seed % 2**64 for seed in seeds]


def _launch(tensors: TensorLists, factors: AdamFactors, seeds: list[int] | None) -> None:
    name = f"adam_{FLOAT_NAMES[tensors.dtype]}{'_stochastic' if seeds else ''}"
    kernel = kernels.load(tensors.device, "adam", name)
    packs = _PACKS_PER_ITEM[tensors.dtype.itemsize]
    tiles = plan_tiles(tensors.params[0], tensors.sizes, tensors.addresses, seeds, packs)
    tiles.launch(kernel, _FACTORS.pack(*factors))
