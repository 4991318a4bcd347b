"""Fused Lamb."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ds_xpu.ops.core.cases import NATIVE_TOLERANCE, Case, Problem, Spread, cases_for, varied
from ds_xpu.ops.core.checks import FLOAT_NAMES, check_has_memory, check_pairs_with, check_tensor
from ds_xpu.ops.core.dispatch import run
from ds_xpu.ops.core.library import define
from ds_xpu.ops.core.table import chunk_size, plan_lone
from ds_xpu.ops.optimizers.elementwise import bias_corrections, blend_weights, chunks, finite
from ds_xpu.runtime import kernels
from ds_xpu.runtime.declarations import declared

_CPP = declared("lamb.cpp")
LambFactors: Any = _CPP.LambFactors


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
    ratio = run(_launch, _fallback, [param, grad, exp_avg, exp_avg_sq], param_copy, factors)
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
    row = _CPP.Row(
        param=param, grad=grad, exp_avg=exp_avg, exp_avg_sq=exp_avg_sq, param_copy=param_copy
    )
    chunk = chunk_size(param.device, param.dtype, _PACKS_PER_ITEM)
    chunks = plan_lone(param.device, chunk, param.numel(), row)
    ratio = param.new_empty(1)
    arguments = _CPP.Arguments(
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


def _fallback(tensors: list[Tensor], param_copy: Tensor | None, a: LambFactors) -> Tensor:
    def update(p: Tensor, m: Tensor, v: Tensor) -> Tensor:
        return m / ((v + a.eps_inside).sqrt() + a.eps_outside) + a.decay * finite(p)

    param_squares, update_squares = tensors[0].new_zeros(2, 1)
    for _, (p, grad, m, v) in chunks(tensors):
        g = grad.float() * a.inverse_grad_scale
        m.mul_(a.beta1).add_(g, alpha=a.one_minus_beta1)
        v.mul_(a.beta2).addcmul_(g, g, value=a.one_minus_beta2)
        param_squares += p.square().sum()
        update_squares += update(p, m, v).square().sum()
    ratio = (param_squares.sqrt() / update_squares.sqrt()).clamp(a.min_ratio, a.max_ratio)
    ratio = torch.where((param_squares == 0) | (update_squares == 0), 1.0, ratio)
    for _, (p, _grad, m, v) in chunks(tensors):
        p -= a.step_size * ratio * update(p, m, v)
    if param_copy is not None:
        param_copy.copy_(tensors[0].view(param_copy.shape))
    return ratio


@cases_for("lamb")
def _cases() -> Iterator[Case]:
    for dtype, name in FLOAT_NAMES.items():
        kernels = [f"lamb_moments_{name}", "lamb_trust_ratio", f"lamb_apply_{name}"]
        yield Case(f"lamb {name}", kernels, partial(_problem, dtype), NATIVE_TOLERANCE)


def _problem(dtype: torch.dtype, spread: Spread) -> Problem:
    p, m = (spread(varied(stride, torch.float32)) for stride in (3, 7))
    g, v = spread(varied(5, dtype)), spread(varied(11, torch.float32).abs() + 1)

    def run() -> tuple[Tensor, ...]:
        lamb_step(p, g, m, v, lr=0.25, betas=(0.6, 0.7), eps=1e-8, step=3, weight_decay=0.5)
        return p, m, v

    # The second pass reads the weights and moments again.
    return Problem(run, (p, g, m, v, p, m, v))
