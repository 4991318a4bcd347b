"""Fused Lamb."""

import struct

import torch
from torch import Tensor

from ds_xpu.ops.checks import FLOAT_NAMES, check_tensor
from ds_xpu.ops.dispatch import run
from ds_xpu.ops.factors import LambFactors, bias_corrections, blend_weights
from ds_xpu.ops.fallback import optimizers as fallback
from ds_xpu.ops.tensor_lists import check_pairs_with
from ds_xpu.ops.tiles import plan_tiles
from ds_xpu.runtime import kernels

_ARGUMENTS = struct.Struct("3Q i 11f")
# Longer tiles than Adam's, to spread the cost of each work-group's reduction.
_PACKS_PER_ITEM = 2


def lamb_step(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    *,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    step: int,
    weight_decay: float = 0.0,
    ratio_bounds: tuple[float, float] = (0.01, 10.0),
    grad_scale: float = 1.0,
    eps_inside_sqrt: bool = False,
    bias_correction: bool = True,
    param_copy: Tensor | None = None,
) -> Tensor:
    """Updates one fp32 parameter in place, and returns its trust ratio on the device.

    `param_copy` receives the new parameter in the gradient's dtype.
    """
    check_tensor("param", param, [torch.float32])
    others = {"param": param, "grad": grad, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
    for name, tensor in others.items():
        check_tensor(name, tensor, FLOAT_NAMES if name == "grad" else [param.dtype], param.device)
        check_pairs_with(name, tensor, param)
    if param_copy is not None:
        check_tensor("param_copy", param_copy, [grad.dtype], param.device)
        check_pairs_with("param_copy", param_copy, param)
    if not ratio_bounds[0] <= ratio_bounds[1]:
        raise ValueError(f"ratio_bounds must be (lowest, highest), not {ratio_bounds}")
    if not grad_scale:
        raise ValueError("grad_scale divides the gradient, so it cannot be 0")

    weights = blend_weights(betas)
    c1, c2 = bias_corrections(betas, step, bias_correction)
    epsilons = (eps, 0.0) if eps_inside_sqrt else (0.0, eps)
    step_size = lr * c2**0.5 / c1
    factors = LambFactors(
        *weights, *epsilons, weight_decay, 1 / grad_scale, step_size, *ratio_bounds
    )
    if not param.numel():
        return param.new_ones(1)
    ratio = run(_launch, fallback.lamb, list(others.values()), param_copy, factors)
    torch.autograd.graph.increment_version(param)
    return ratio


def _launch(tensors: list[Tensor], param_copy: Tensor | None, factors: LambFactors) -> Tensor:
    param, grad = tensors[:2]
    suffix = FLOAT_NAMES[grad.dtype]
    moments, trust_ratio, apply = (
        kernels.load(param.device, "lamb", f"lamb_{stage}")
        for stage in (f"moments_{suffix}", "trust_ratio", f"apply_{suffix}")
    )
    addresses = [tensor.data_ptr() for tensor in tensors]
    tiles = plan_tiles(param, [param.numel()], addresses, None, _PACKS_PER_ITEM)
    tile_squares, ratio = param.new_empty(tiles.work_groups, 2), param.new_empty(1)
    copy_address = 0 if param_copy is None else param_copy.data_ptr()
    arguments = _ARGUMENTS.pack(
        copy_address, tile_squares.data_ptr(), ratio.data_ptr(), tiles.work_groups, *factors
    )
    tiles.launch(moments, arguments)
    tiles.launch(trust_ratio, arguments, work_groups=1)
    tiles.launch(apply, arguments)
    return ratio
