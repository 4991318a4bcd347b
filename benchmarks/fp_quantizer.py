"""Our FP quantizer's op module beside DeepSpeed's CUDA one, or beside the same in eager torch."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from deepspeed.ops.op_builder import FPQuantizerBuilder
from torch import Tensor

from benchmarks.case import DEEPSPEED_CUDA, OURS, Call, Case
from ds_xpu.op_builder import fp_quantizer as ours
from ds_xpu.ops.fp_quantizer.fp_dequantize import fp_dequantize_fallback
from ds_xpu.ops.fp_quantizer.fp_quantize import fp_quantize_fallback
from ds_xpu.ops.fp_quantizer.minifloat import FORMATS, Format

# CUDA's kernel launches nothing for groups above 1,536.
GPU_GROUP_SIZES, CPU_GROUP_SIZES = (128, 512, 1024), (512,)
# Eager torch needs tens of bytes for each element, so it checks the first and last rows.
_CHECKED_ROWS = 4096


def _data(coding: Format, size: int, elements: int, device: torch.device) -> tuple[Tensor, Tensor]:
    x = torch.randn(elements // size, size, dtype=torch.bfloat16, device=device)
    return x, x.new_zeros((len(x), coding.row_bytes(size)), dtype=torch.uint8)


def _case(
    name: str,
    source: Tensor,
    target: Tensor,
    on_module: Callable[[Any], object],
    in_eager_torch: Callable[[Tensor, Tensor], None],
) -> Case:
    contenders: dict[str, Call] = {OURS: partial(on_module, ours)}
    if source.device.type == "cuda":
        contenders[DEEPSPEED_CUDA] = partial(on_module, FPQuantizerBuilder().load())
    else:
        contenders["eager torch"] = partial(in_eager_torch, source, target)

    def check() -> None:
        for contender, call in contenders.items():
            target.zero_()
            call()
            for part in (slice(_CHECKED_ROWS), slice(-_CHECKED_ROWS, None)):
                wanted = torch.empty_like(target[part])
                in_eager_torch(source[part], wanted)
                # Ours is exact but for a rare tie. CUDA's fast maths move more ties, and scales.
                allowed = 0.02 if contender == DEEPSPEED_CUDA else 0.0005
                if (target[part] != wanted).sum() > allowed * wanted.numel():
                    raise RuntimeError(f"{name}: {contender} differs from eager torch")

    return Case(name, source.nbytes + target.nbytes, contenders, check)


def _quantize(name: str, coding: Format, size: int, elements: int, device: torch.device) -> Case:
    x, rows = _data(coding, size, elements, device)
    return _case(
        name,
        x,
        rows,
        lambda op: op.quantize(rows, x, size, False, coding.bits, coding.mantissa_bits),
        lambda x, rows: fp_quantize_fallback(x, rows, coding, coding.groups(x.numel(), size), None),
    )


def _dequantize(name: str, coding: Format, size: int, elements: int, device: torch.device) -> Case:
    x, rows = _data(coding, size, elements, device)
    ours.quantize(rows, x, size, False, coding.bits, coding.mantissa_bits)
    return _case(
        name,
        rows,
        x,
        lambda op: op.dequantize(x, rows, size, coding.mantissa_bits, coding.exponent_bits),
        lambda rows, x: fp_dequantize_fallback(
            rows, x, None, coding, coding.groups(x.numel(), size)
        ),
    )


def cases(device: torch.device, elements: int) -> Iterator[tuple[str, Callable[[str], Case]]]:
    sizes = CPU_GROUP_SIZES if device.type == "cpu" else GPU_GROUP_SIZES
    makers = {"fp_quantize": _quantize, "fp_dequantize": _dequantize}
    for (op, make), (name, coding), size in product(makers.items(), FORMATS.items(), sizes):
        maker = partial(make, coding=coding, size=size, elements=elements, device=device)
        yield f"{op} {name} /{size}", maker
