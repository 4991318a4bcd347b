"""Adam, Lion and Lamb in torch ops."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ds_xpu.ops.factors import AdamFactors, LambFactors, LionFactors
from ds_xpu.ops.fallback import noise
from ds_xpu.ops.tensor_lists import TensorLists

# A ZeRO partition can fill most of a device, so temporaries are kept to this many elements.
_CHUNK = 2**22


def _chunks(tensors: Sequence[Tensor]) -> Iterator[tuple[int, list[Tensor]]]:
    flat = [tensor.as_strided([tensor.numel()], [1]) for tensor in tensors]
    for start in range(0, len(flat[0]), _CHUNK):
        yield start, [tensor[start : start + _CHUNK] for tensor in flat]


def adam(tensors: TensorLists, a: AdamFactors, seeds: list[int] | None) -> None:
    for index, row in enumerate(zip(*tensors.lists, strict=True)):
        for start, (param, grad, exp_avg, exp_avg_sq) in _chunks(row):
            p = param.float()
            g = grad.float() + a.l2_decay * p
            m = a.beta1 * exp_avg.float() + a.one_minus_beta1 * g
            v = a.beta2 * exp_avg_sq.float() + a.one_minus_beta2 * g * g
            p = p - (
                a.step_size * m / (v.sqrt() * a.inverse_root_c2 + a.eps) + a.lr_times_decay * p
            )
            if seeds:
                draws = noise.draws(seeds[index], a.step, start, p)
                p, m, v = map(noise.round_to_bf16, (p, m, v), draws)
            param.copy_(p)
            exp_avg.copy_(m)
            exp_avg_sq.copy_(v)


def lion(tensors: TensorLists, a: LionFactors) -> None:
    for row in zip(*tensors.lists, strict=True):
        for _, (param, grad, exp_avg) in _chunks(row):
            p, g, m = param.float(), grad.float(), exp_avg.float()
            direction = (a.beta1 * m + a.one_minus_beta1 * g).sign()
            param.copy_(p - (a.lr * direction + a.lr_times_decay * p))
            exp_avg.copy_(a.beta2 * m + a.one_minus_beta2 * g)


def lamb(tensors: list[Tensor], param_copy: Tensor | None, a: LambFactors) -> Tensor:
    def update(p: Tensor, m: Tensor, v: Tensor) -> Tensor:
        return m / ((v + a.eps_inside).sqrt() + a.eps_outside) + a.decay * p

    param_squares, update_squares = tensors[0].new_zeros(2, 1)
    for _, (p, grad, m, v) in _chunks(tensors):
        g = grad.float() * a.inverse_grad_scale
        m.mul_(a.beta1).add_(g, alpha=a.one_minus_beta1)
        v.mul_(a.beta2).addcmul_(g, g, value=a.one_minus_beta2)
        param_squares += p.square().sum()
        update_squares += update(p, m, v).square().sum()
    ratio = (param_squares.sqrt() / update_squares.sqrt()).clamp(a.min_ratio, a.max_ratio)
    ratio = torch.where((param_squares == 0) | (update_squares == 0), 1.0, ratio)
    for _, (p, _grad, m, v) in _chunks(tensors):
        p -= a.step_size * ratio * update(p, m, v)
    if param_copy is not None:
        param_copy.copy_(tensors[0].view(param_copy.shape))
    return ratio
