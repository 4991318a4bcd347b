"""The optimizers and their gradient norm, in torch ops."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from ds_xpu.csrc.kernels.adam_update import AdamFactors
from ds_xpu.csrc.kernels.block_moments import BLOCK_SIZE
from ds_xpu.csrc.kernels.lamb import LambFactors
from ds_xpu.csrc.kernels.lion_update import LionFactors
from ds_xpu.csrc.kernels.noise import ELEMENTS_PER_HASH
from ds_xpu.ops import block_moments
from ds_xpu.ops.fallback import noise
from ds_xpu.ops.rows import Lists

# A ZeRO partition can fill most of a device, so temporaries are kept to this many elements.
_CHUNK = 2**22


def chunks(tensors: Sequence[Tensor]) -> Iterator[tuple[int, list[Tensor]]]:
    flat = [tensor.as_strided([tensor.numel()], [1]) for tensor in tensors]
    for start in range(0, len(flat[0]), _CHUNK):
        yield start, [tensor[start : start + _CHUNK] for tensor in flat]


def _finite(values: Tensor) -> Tensor:
    largest = torch.finfo(torch.float32).max
    return values.clamp(-largest, largest)


def adam_update(a: AdamFactors, p: Tensor, g: Tensor, m: Tensor, v: Tensor) -> list[Tensor]:
    """The new weights and moments, from old ones in fp32."""
    decaying = _finite(p)
    g = g + a.l2_decay * decaying
    m = a.beta1 * m + a.one_minus_beta1 * g
    v = a.beta2 * v + a.one_minus_beta2 * g * g
    change = a.step_size * m / (v.sqrt() * a.inverse_root_c2 + a.eps) + a.lr_times_decay * decaying
    return [p - change, m, v]


def lion_update(a: LionFactors, p: Tensor, g: Tensor, m: Tensor) -> list[Tensor]:
    direction = (a.beta1 * m + a.one_minus_beta1 * g).sign()
    change = a.lr * direction + a.lr_times_decay * _finite(p)
    return [p - change, a.beta2 * m + a.one_minus_beta2 * g]


def update_chunk(
    update: Callable[..., list[Tensor]],
    chunk: Sequence[Tensor],
    draws: Sequence[Tensor] | None = None,
) -> None:
    """`chunk` is weights, gradients and moments. With `draws`, results round stochastically."""
    param, _, *moments = chunk
    results = update(*(tensor.float() for tensor in chunk))
    if draws is not None:
        results = list(map(noise.round_to_bf16, results, draws))
    for tensor, result in zip([param, *moments], results, strict=True):
        tensor.copy_(result)


def adam(lists: Lists, a: AdamFactors, seeds: list[int] | None) -> None:
    for index, row in enumerate(zip(*lists, strict=True)):
        for start, chunk in chunks(row):
            draws = noise.draws(seeds[index], a.step, start, chunk[0]) if seeds else None
            update_chunk(partial(adam_update, a), chunk, draws)


def adam8bit_chunk(
    param: Tensor,
    grad: Tensor,
    codes: Tensor,
    scales: Tensor,
    start: int,
    a: AdamFactors,
    seed: int,
) -> None:
    """`param` and `grad` are elements `start` onwards of what `codes` and `scales` stand for."""
    blocks = slice(start // BLOCK_SIZE, (start + _CHUNK) // BLOCK_SIZE)
    moments = block_moments.decode(codes[blocks], scales[blocks], len(param))
    p, m, v = adam_update(a, param.float(), grad.float(), *moments)
    p_draws, m_draws, v_draws = noise.draws(seed, a.step, start, p, ELEMENTS_PER_HASH)
    param.copy_(noise.round_to_bf16(p, p_draws) if param.dtype == torch.bfloat16 else p)
    block_moments.encode(m, v, codes[blocks], scales[blocks], (m_draws, v_draws))


def adam8bit(lists: Lists, a: AdamFactors, seeds: list[int]) -> None:
    for param, grad, codes, scales, seed in zip(*lists, seeds, strict=True):
        for start, (weights, grads) in chunks([param, grad]):
            adam8bit_chunk(weights, grads, codes, scales, start, a, seed)


def square_sums(tensors: Sequence[Tensor], scales: Sequence[float]) -> Tensor:
    sums = [
        torch.stack([(chunk.float() * scale).square_().sum() for scale in scales])
        for tensor in tensors
        for _, (chunk,) in chunks([tensor])
    ]
    return torch.stack(sums).sum(dim=0)


def lion(lists: Lists, a: LionFactors) -> None:
    for row in zip(*lists, strict=True):
        for _, chunk in chunks(row):
            update_chunk(partial(lion_update, a), chunk)


def lamb(tensors: list[Tensor], param_copy: Tensor | None, a: LambFactors) -> Tensor:
    def update(p: Tensor, m: Tensor, v: Tensor) -> Tensor:
        return m / ((v + a.eps_inside).sqrt() + a.eps_outside) + a.decay * _finite(p)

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
