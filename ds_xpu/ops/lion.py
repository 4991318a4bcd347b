"""Fused Lion."""

import struct
from collections.abc import Sequence

from torch import Tensor

from ds_xpu.ops.checks import FLOAT_NAMES
from ds_xpu.ops.dispatch import run
from ds_xpu.ops.factors import LionFactors, blend_weights
from ds_xpu.ops.fallback import optimizers as fallback
from ds_xpu.ops.tensor_lists import TensorLists
from ds_xpu.ops.tiles import plan_tiles
from ds_xpu.runtime import kernels

_FACTORS = struct.Struct("6f")


def lion_step(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    *,
    lr: float,
    betas: tuple[float, float],
    weight_decay: float = 0.0,
) -> None:
    """Updates parameters and moments in place, in one launch."""
    tensors = TensorLists(params=params, grads=grads, exp_avgs=exp_avgs)
    factors = LionFactors(*blend_weights(betas), lr, lr * weight_decay)
    if params:
        run(_launch, fallback.lion, tensors, factors)
        tensors.mark_written()


def _launch(tensors: TensorLists, factors: LionFactors) -> None:
    kernel = kernels.load(tensors.device, "lion", f"lion_{FLOAT_NAMES[tensors.dtype]}")
    tiles = plan_tiles(tensors.params[0], tensors.sizes, tensors.addresses)
    tiles.launch(kernel, _FACTORS.pack(*factors))
