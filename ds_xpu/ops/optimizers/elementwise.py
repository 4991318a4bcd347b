"""What the optimizers' ops share: their betas, and an update in torch ops, chunk by chunk."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from ds_xpu.ops.core import noise

# A ZeRO partition can fill most of a device, so temporaries are kept to this many elements.
CHUNK = 2**22


def chunks(tensors: Sequence[Tensor]) -> Iterator[tuple[int, list[Tensor]]]:
    flat = [tensor.as_strided([tensor.numel()], [1]) for tensor in tensors]
    for start in range(0, len(flat[0]), CHUNK):
        yield start, [tensor[start : start + CHUNK] for tensor in flat]


def finite(values: Tensor) -> Tensor:
    largest = torch.finfo(torch.float32).max
    return values.clamp(-largest, largest)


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


def blend_weights(betas: Sequence[float]) -> dict[str, float]:
    beta1, beta2 = betas
    if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
        raise ValueError(f"betas must be at least 0 and below 1, not {betas}")
    return {
        "beta1": beta1,
        "one_minus_beta1": 1 - beta1,
        "beta2": beta2,
        "one_minus_beta2": 1 - beta2,
    }


def bias_corrections(betas: Sequence[float], step: int, wanted: bool) -> tuple[float, float]:
    if not step >= 1:
        raise ValueError(f"step counts from 1, but is {step}")
    return (1 - betas[0] ** step, 1 - betas[1] ** step) if wanted else (1.0, 1.0)
