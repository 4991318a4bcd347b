"""A problem for every kernel, chosen so that its answer can be written down without a reference.

Tensors repeat one pattern, so that a large one is made and checked without leaving the device.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch
from torch import Tensor

from ds_xpu import ops

PATTERN_LENGTH = 1 << 17
_FLOATS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
# A work-group keeps the first in registers, and reads the second twice.
_GROUP_SIZES = (2048, PATTERN_LENGTH // 2)
_BETAS = (0.5, 0.75)  # the first step's update is then just the gradient's sign
_LR, _DECAY = 0.25, 0.5
_ODD_TAIL = 1003

Spread = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Case:
    run: Callable[[], tuple[Tensor, ...]]
    answers: tuple[Tensor, ...]  # the pattern of each of the first run's results
    read: tuple[Tensor, ...]  # with the results, the bytes that the op has to move
    tolerance: float = 0.0


def cases(spread: Spread) -> Iterator[tuple[str, Callable[[], Case]]]:
    """`spread` repeats a pattern on the device. Each case allocates only when it is made."""
    for name, dtype in _FLOATS.items():
        yield f"adam {name}", partial(_adam, spread, dtype, None)
    yield "adam bf16 stochastic", partial(_adam, spread, torch.bfloat16, [1, 2])
    for (name, dtype), (op, make) in product(_FLOATS.items(), [("lion", _lion), ("lamb", _lamb)]):
        yield f"{op} {name}", partial(make, spread, dtype)
    for bits in (8, 4):
        for (name, dtype), size in product(_FLOATS.items(), _GROUP_SIZES):
            yield (
                f"quantize {name} int{bits} /{size}",
                partial(_quantize, spread, dtype, bits, size),
            )
        for name, dtype in _FLOATS.items():
            yield f"dequantize int{bits} {name}", partial(_dequantize, spread, dtype, bits)
        yield f"dequantize uint{bits} fp16", partial(_dequantize_unsigned, spread, bits)
        yield f"swizzle_quant int{bits}", partial(_swizzle, spread, bits)
        for size, out_size in [*zip(_GROUP_SIZES, _GROUP_SIZES, strict=True), _GROUP_SIZES]:
            label = f"quantized_reduction int{bits} /{size} /{out_size}"
            yield label, partial(_reduction, spread, bits, size, out_size)


def _weights_and_gradients() -> tuple[Tensor, Tensor]:
    index = torch.arange(PATTERN_LENGTH)
    return (index % 13 - 6) / 4, (index % 5 - 2.5) / 2


def _in_two(*tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """A long tensor and a short misaligned one, which takes the kernels through their table."""
    return [tensor.split([len(tensor) - _ODD_TAIL, _ODD_TAIL]) for tensor in tensors]


def _adam(spread: Spread, dtype: torch.dtype, seeds: list[int] | None) -> Case:
    weights, gradients = _weights_and_gradients()
    p, g = spread(weights.to(dtype)), spread(gradients.to(dtype))
    m, v = torch.zeros_like(p), torch.zeros_like(p)
    lists = _in_two(p, g, m, v)

    def run() -> tuple[Tensor, ...]:
        ops.adam_step(
            *lists,
            lr=_LR,
            betas=_BETAS,
            eps=1e-12,
            step=1,
            weight_decay=_DECAY,
            rounding_seeds=seeds,
        )
        return p, m, v

    stepped = weights * (1 - _LR * _DECAY) - _LR * gradients.sign()
    return Case(run, (stepped, gradients / 2, gradients**2 / 4), (p, g, m, v), _tolerance(dtype))


def _lion(spread: Spread, dtype: torch.dtype) -> Case:
    weights, gradients = _weights_and_gradients()
    p, g = spread(weights.to(dtype)), spread(gradients.to(dtype))
    m = torch.zeros_like(p)
    lists = _in_two(p, g, m)

    def run() -> tuple[Tensor, ...]:
        ops.lion_step(*lists, lr=_LR, betas=_BETAS, weight_decay=_DECAY)
        return p, m

    stepped = weights * (1 - _LR * _DECAY) - _LR * gradients.sign()
    return Case(run, (stepped, gradients / 4), (p, g, m), _tolerance(dtype))


def _lamb(spread: Spread, dtype: torch.dtype) -> Case:
    weights, gradients = _weights_and_gradients()
    p, g = spread(weights), spread(gradients.to(dtype))
    m, v = torch.zeros_like(p), torch.zeros_like(p)

    def run() -> tuple[Tensor, ...]:
        ops.lamb_step(p, g, m, v, lr=_LR, betas=_BETAS, eps=1e-12, step=1)
        return p, m, v

    trust_ratio = weights.square().mean().sqrt()
    stepped = weights - _LR * trust_ratio * gradients.sign()
    # The second pass reads the weights and moments again.
    return Case(run, (stepped, gradients / 2, gradients**2 / 4), (p, g, m, v, p, m, v), 1e-4)


def _tolerance(dtype: torch.dtype) -> float:
    return 2 * torch.finfo(dtype).eps if dtype.itemsize == 2 else 1e-5


def _quantized(bits: int, group_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Values, codes and scales. Every group holds the lowest code, which makes its scale exact."""
    codes = torch.arange(PATTERN_LENGTH) * 7 % 2**bits - 2 ** (bits - 1)
    scales = torch.tensor([0.5, 0.125]).repeat_interleave(PATTERN_LENGTH // 2)
    return codes * scales, _packed(codes, bits).to(torch.int8), scales[::group_size]


def _packed(codes: Tensor, bits: int) -> Tensor:
    return codes if bits == 8 else codes[0::2] * 16 + (codes[1::2] & 15)


def _quantize(spread: Spread, dtype: torch.dtype, bits: int, group_size: int) -> Case:
    values, codes, scales = _quantized(bits, group_size)
    x = spread(values.to(dtype))
    return Case(
        partial(ops.quantize, x, groups=len(x) // group_size, bits=bits), (codes, scales), (x,)
    )


def _swizzle(spread: Spread, bits: int) -> Case:
    """Two nodes of two devices: the parts come out in the order 0, 2, 1, 3."""
    values, codes, scales = _quantized(bits, _GROUP_SIZES[0])
    x = spread(values.half())
    part_scales = 2.0 ** torch.arange(4, device=x.device)[:, None]
    x.view(4, -1).mul_(part_scales)
    groups = len(x) // _GROUP_SIZES[0]

    def run() -> tuple[Tensor, ...]:
        out, params = ops.swizzle_quant(x, groups=groups, nodes=2, devices_per_node=2, bits=bits)
        return out, params.view(2, 2, -1) / part_scales.view(2, 2, 1).transpose(0, 1)

    return Case(run, (codes, scales), (x,))


def _dequantize(spread: Spread, dtype: torch.dtype, bits: int) -> Case:
    values, *patterns = _quantized(bits, _GROUP_SIZES[0])
    codes, scales = map(spread, patterns)

    def run() -> tuple[Tensor, ...]:
        return (ops.dequantize(codes, scales, groups=len(scales), bits=bits, dtype=dtype),)

    return Case(run, (values,), (codes, scales))


def _dequantize_unsigned(spread: Spread, bits: int) -> Case:
    levels = torch.arange(PATTERN_LENGTH) * 7 % 2**bits
    codes = spread(_packed(levels, bits).to(torch.uint8))
    scales = spread(torch.full((PATTERN_LENGTH // _GROUP_SIZES[0],), 4.0).half())
    minimums = -scales

    def run() -> tuple[Tensor, ...]:
        return (ops.dequantize_unsigned(codes, scales, minimums, bits=bits),)

    return Case(run, (levels / 4 - 4,), (codes, scales, minimums))


def _reduction(spread: Spread, bits: int, group_size: int, out_group_size: int) -> Case:
    """A piece plus three times itself has the same codes, at four times the scale."""
    _, code_pattern, scale_pattern = _quantized(bits, group_size)
    codes, scales = spread(code_pattern), spread(scale_pattern)
    scales[len(scales) // 2 :] *= 3
    out_groups = len(scales) // 2 * group_size // out_group_size
    groups = {"in_groups": len(scales), "out_groups": out_groups}

    def run() -> tuple[Tensor, ...]:
        return ops.quantized_reduction(codes, scales, **groups, pieces=2, bits=bits, symmetric=True)

    return Case(run, (code_pattern, 4 * _quantized(bits, out_group_size)[2]), (codes, scales))
