"""Our Quantizer op module beside DeepSpeed's CUDA one, or beside the same sums in eager torch."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import torch
from deepspeed.ops.op_builder import QuantizerBuilder

from benchmarks.case import DEEPSPEED_CUDA, OURS, Call, Case
from ds_xpu.op_builder import quantizer as ours
from ds_xpu.ops.quantizer.dequantize import dequantize_fallback
from ds_xpu.ops.quantizer.groups import Groups
from ds_xpu.ops.quantizer.quantize import quantize_fallback
from ds_xpu.ops.quantizer.quantized_reduction import reduction_fallback

GPU_GROUP_SIZES = (128, 256, 512, 1024, 2048, 4096, 8192)
CPU_GROUP_SIZES = (128, 2048)
NODES, DEVICES = 2, 4


def _case(
    name: str,
    bytes_moved: int,
    on_module: Callable[[Any], Any],
    in_eager_torch: Callable[[], Any],
    groups: Groups,
    device: torch.device,
) -> Case:
    contenders: dict[str, Call] = {OURS: partial(on_module, ours)}
    if device.type == "cuda":
        contenders[DEEPSPEED_CUDA] = partial(on_module, QuantizerBuilder().load())
    else:
        contenders["eager torch"] = in_eager_torch

    def values(result: Any) -> torch.Tensor:
        if isinstance(result, torch.Tensor):
            return result.flatten()
        codes, params = result
        return dequantize_fallback(codes, params, None, groups, torch.float16).flatten()

    def check() -> None:
        actual, wanted = values(contenders[OURS]()), values(in_eager_torch())
        # Rounding ties may fall either way.
        if (~torch.isclose(actual, wanted, rtol=2e-3, atol=1e-4)).sum() > 0.002 * len(wanted):
            raise RuntimeError(f"{name} differs from eager torch")

    return Case(name, bytes_moved, contenders, check)


def _coded_bytes(groups: Groups) -> int:
    return groups.code_bytes + 4 * groups.number


def _input(groups: Groups, device: torch.device) -> torch.Tensor:
    shape = (groups.number, groups.size)
    return torch.empty(shape, dtype=torch.float16, device=device).uniform_(-1, 1)


def _quantize(name: str, groups: Groups, device: torch.device) -> Case:
    x = _input(groups, device)
    return _case(
        name,
        x.nbytes + _coded_bytes(groups),
        lambda op: op.quantize(x, groups.number, groups.bits, op.Symmetric),
        lambda: quantize_fallback(x, groups, (1, 1, 1)),
        groups,
        device,
    )


def _swizzle_quant(name: str, groups: Groups, device: torch.device) -> Case:
    x = _input(groups, device)
    return _case(
        name,
        x.nbytes + _coded_bytes(groups),
        lambda op: op.swizzle_quant(x, groups.number, groups.bits, op.Symmetric, 1, NODES, DEVICES),
        lambda: quantize_fallback(x, groups, (NODES, DEVICES, 1)),
        groups,
        device,
    )


def _dequantize(name: str, groups: Groups, device: torch.device) -> Case:
    codes, params = ours.quantize(
        _input(groups, device), groups.number, groups.bits, ours.Symmetric
    )
    return _case(
        name,
        2 * groups.number * groups.size + _coded_bytes(groups),
        lambda op: op.dequantize(codes, params, groups.number, groups.bits, op.Symmetric),
        lambda: dequantize_fallback(codes, params, None, groups, torch.float16),
        groups,
        device,
    )


def _quantized_reduction(name: str, groups: Groups, device: torch.device) -> Case:
    x = _input(groups, device)
    codes, params = ours.swizzle_quant(x, groups.number, groups.bits, ours.Symmetric, 1, 1, DEVICES)
    sums = groups._replace(number=groups.number // DEVICES)
    counts = (groups.number, sums.number, groups.bits)
    return _case(
        name,
        _coded_bytes(groups) + _coded_bytes(sums),
        lambda op: op.quantized_reduction(codes, params, *counts, op.Symmetric, DEVICES),
        lambda: reduction_fallback(codes, params, groups, sums, DEVICES),
        sums,
        device,
    )


def cases(device: torch.device, elements: int) -> Iterator[tuple[str, Callable[[str], Case]]]:
    sizes = CPU_GROUP_SIZES if device.type == "cpu" else GPU_GROUP_SIZES
    makers = {
        "quantize": _quantize,
        "dequantize": _dequantize,
        "swizzle_quant": _swizzle_quant,
        "quantized_reduction": _quantized_reduction,
    }
    for (op, make), bits, size in product(makers.items(), (8, 4), sizes):
        groups = Groups(elements // size, size, bits, symmetric=True)
        yield f"{op} int{bits} /{size}", partial(make, groups=groups, device=device)
