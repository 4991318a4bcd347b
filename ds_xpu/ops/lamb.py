"""Fused Lamb."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ds_xpu.csrc.kernels.lamb import Arguments, LambFactors, Row
from ds_xpu.ops.checks import FLOAT_NAMES, check_has_memory, check_pairs_with, check_tensor
from ds_xpu.ops.dispatch import run
from ds_xpu.ops.factors import bias_corrections, blend_weights
from ds_xpu.ops.fallback import optimizers as fallback
from ds_xpu.ops.library import define
from ds_xpu.ops.table import chunk_size, plan_lone
from ds_xpu.runtime import kernels

# Longer chunks than Adam's, to spread the cost of each work-group's reduction.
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
    tensors = (param, grad, exp_avg, exp_avg_sq, param_copy)
    _checked(*tensors)
    switches = (bool(eps_inside_sqrt), bool(bias_correction))
    return _OP(
        *tensors, lr, betas, eps, int(step), weight_decay, ratio_bounds, grad_scale, *switches
    )


def _checked(
    param: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, param_copy: Tensor | None
) -> dict[str, Tensor]:
    check_tensor("param", param, [torch.float32])
    check_tensor("grad", grad, FLOAT_NAMES, param.device)
    check_tensor("exp_avg", exp_avg, [torch.float32], param.device)
    check_tensor("exp_avg_sq", exp_avg_sq, [torch.float32], param.device)
    tensors = {"param": param, "grad": grad, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
    if param_copy is not None:
        check_tensor("param_copy", param_copy, [grad.dtype], param.device)
        tensors["param_copy"] = param_copy
    return tensors


def _lamb_step(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    param_copy: Tensor | None,
    lr: float,
    betas: Sequence[float],
    eps: float,
    step: int,
    weight_decay: float,
    ratio_bounds: Sequence[float],
    grad_scale: float,
    eps_inside_sqrt: bool,
    bias_correction: bool,
) -> Tensor:
    for name, tensor in _checked(param, grad, exp_avg, exp_avg_sq, param_copy).items():
        check_has_memory(name, tensor)
        check_pairs_with(name, tensor, param)
    if not ratio_bounds[0] <= ratio_bounds[1]:
        raise ValueError(f"ratio_bounds must be (lowest, highest), not {ratio_bounds}")
    if not grad_scale:
        raise ValueError("grad_scale divides the gradient, so it cannot be 0")

    weights = blend_weights(betas)
    c1, c2 = bias_corrections(betas, step, bias_correction)
    factors = LambFactors(
        **weights,
        eps_inside=eps if eps_inside_sqrt else 0.0,
        eps_outside=0.0 if eps_inside_sqrt else eps,
        decay=weight_decay,
        inverse_grad_scale=1 / grad_scale,
        step_size=lr * c2**0.5 / c1,
        min_ratio=ratio_bounds[0],
        max_ratio=ratio_bounds[1],
    )
    if not param.numel():
        return param.new_ones(1)
    ratio = run(_launch, fallback.lamb, [param, grad, exp_avg, exp_avg_sq], param_copy, factors)
    torch.autograd.graph.increment_version(param)
    return ratio


_OP = define(
    "lamb_step(Tensor(a!) param, Tensor grad, Tensor(b!) exp_avg, Tensor(c!) exp_avg_sq, "
    "Tensor(d!)? param_copy, float lr, float[] betas, float eps, SymInt step, float weight_decay, "
    "float[] ratio_bounds, float grad_scale, bool eps_inside_sqrt, bool bias_correction) -> Tensor",
    _lamb_step,
    fake=lambda param, *_: param.new_empty(1),
)


def _launch(tensors: list[Tensor], param_copy: Tensor | None, factors: LambFactors) -> Tensor:
    param, grad, exp_avg, exp_avg_sq = tensors
    suffix = FLOAT_NAMES[grad.dtype]
    moments, trust_ratio, apply = (
        kernels.load(param.device, "lamb", f"lamb_{stage}")
        for stage in (f"moments_{suffix}", "trust_ratio", f"apply_{suffix}")
    )
    row = Row(param=param, grad=grad, exp_avg=exp_avg, exp_avg_sq=exp_avg_sq, param_copy=param_copy)
    chunk = chunk_size(param.device, param.dtype, _PACKS_PER_ITEM)
    chunks = plan_lone(param.device, chunk, param.numel(), row)
    ratio = param.new_empty(1)
    arguments = Arguments(
        table=chunks.table,
        lone=row,
        chunk_squares=param.new_empty(chunks.work_groups, 2),
        ratio=ratio,
        chunks=chunks.work_groups,
        factors=factors,
    )
    chunks.launch(moments, arguments)
    trust_ratio.launch(arguments, 1, chunks.items)
    chunks.launch(apply, arguments)
    return ratio
