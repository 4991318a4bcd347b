"""Group-wise quantization to small floats, in the format of DeepSpeed's CUDA FP quantizer."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ds_xpu.ops.core.cases import PATTERN_LENGTH, Case, Problem, Spread, cases_for, varied
from ds_xpu.ops.core.checks import FLOAT_NAMES, check_has_memory, check_tensor, readable
from ds_xpu.ops.core.dispatch import run
from ds_xpu.ops.core.library import define
from ds_xpu.ops.core.noise import draws
from ds_xpu.ops.fp_quantizer.minifloat import SCALE_BYTES, Format, check_out, format_named, recut
from ds_xpu.ops.quantizer.groups import Groups, Teams
from ds_xpu.runtime import kernels
from ds_xpu.runtime.declarations import declared

_CPP = declared("fp_quantize.cpp")


def fp_quantize(
    x: Tensor,
    *,
    format: str = "e4m3",
    group_size: int = 512,
    rounding_seed: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """A uint8 row for each group: its codes, then its scale. A seed rounds stochastically."""
    coding, groups = _checked(x, out, format, group_size, rounding_seed)
    if out is None:
        out = x.new_empty((groups.number, coding.row_bytes(group_size)), dtype=torch.uint8)
    _FP_QUANTIZE(x, out, format, group_size, rounding_seed)
    return out


def _checked(
    x: Tensor, out: Tensor | None, format: str, group_size: int, seed: int | None
) -> tuple[Format, Groups]:
    check_tensor("x", x, FLOAT_NAMES)
    coding = format_named(format)
    groups = coding.groups(x.numel(), group_size)
    if seed is not None and not (isinstance(seed, int | torch.SymInt) and 0 <= seed < 2**63):
        raise ValueError(f"rounding_seed must be a whole number from 0 to 2^63 - 1, not {seed!r}")
    if out is not None:
        check_out(out, [torch.uint8], x.device, groups.number * coding.row_bytes(group_size))
    return coding, groups


def _fp_quantize(x: Tensor, out: Tensor, format: str, group_size: int, seed: int | None) -> None:
    coding, groups = _checked(x, out, format, group_size, seed)
    check_has_memory("out", out)
    if groups.number:
        run(_launch, fp_quantize_fallback, readable("x", x), out, coding, groups, seed)


def _fake(x: Tensor, out: Tensor, format: str, group_size: int, seed: int | None) -> None:
    _checked(x, out, format, group_size, seed)


_FP_QUANTIZE = define(
    "fp_quantize(Tensor x, Tensor(a!) rows, str format, SymInt group_size, SymInt? seed) -> ()",
    _fp_quantize,
    _fake,
)


def _launch(x: Tensor, rows: Tensor, coding: Format, groups: Groups, seed: int | None) -> None:
    teams = Teams(x.device, groups)
    aligned = groups.size % _CPP.GPU_CODES_PER_PACK == 0 and x.data_ptr() % _CPP.PACK_BYTES == 0
    whole_words = coding.row_bytes(groups.size) % 4 == 0 and rows.data_ptr() % 4 == 0
    held = teams.can_hold and aligned and whole_words and x.dtype != torch.float32
    name = f"fp_quantize_{FLOAT_NAMES[x.dtype]}_fp{coding.bits}_{'held' if held else 'streamed'}"
    arguments = _CPP.Arguments(
        groups=teams.groups,
        input=x,
        rows=rows,
        seed=seed or 0,
        stochastic=seed is not None,
        exponent_bits=coding.exponent_bits,
        largest_in_units=coding.largest / coding.unit,
        over_largest=1 / coding.largest,
    )
    teams.launch(kernels.load(x.device, "fp_quantize", name), arguments)


def fp_quantize_fallback(
    x: Tensor, rows: Tensor, coding: Format, groups: Groups, seed: int | None
) -> None:
    """minifloat.hpp explains the arithmetic."""
    values = x.view(groups.number, -1).float()
    magnitudes = values.abs()
    largest = magnitudes.amax(dim=1, keepdim=True).nan_to_num(torch.inf, torch.inf)
    reach = largest.clamp(min=_CPP.LEAST_REACH)
    multiplier = torch.full_like(reach, coding.largest / coding.unit) / reach
    units = magnitudes * multiplier
    z = torch.maximum(2 * units, units + 2).view(torch.int32)

    dropped = 23 - coding.mantissa_bits
    carry: Tensor | int = 1 << (dropped - 1)
    if seed is not None:
        group = torch.arange(groups.number, device=x.device)[:, None]
        carry = (draws(seed, group, 0, values[0])[0].int() & 0xFFF0 | 8) << (dropped - 16)
    sign = 1 << (coding.bits - 1)
    codes = (z + carry) >> dropped & (sign - 1) | values.signbit().int() * sign

    rows = rows.view(groups.number, -1)
    rows[:, :-SCALE_BYTES] = recut(codes, coding.bits, 8, rows.shape[1] - SCALE_BYTES)
    scales = torch.where(largest == 0, 0, reach * (1 / coding.largest))
    rows[:, -SCALE_BYTES:] = scales.view(torch.uint8)


CASE_FORMATS = {4: "e2m1", 6: "e3m2", 8: "e4m3", 12: "e4m7"}
CASE_GROUP_SIZE = 512


@cases_for("fp_quantize")
def _cases() -> Iterator[Case]:
    for bits, format in CASE_FORMATS.items():
        for dtype, name in FLOAT_NAMES.items():
            sizes = {"held": CASE_GROUP_SIZE, "streamed": PATTERN_LENGTH // 2}
            if dtype == torch.float32:
                sizes = {"streamed": CASE_GROUP_SIZE}
            for strategy, size in sizes.items():
                kernel = f"fp_quantize_{name}_fp{bits}_{strategy}"
                make = partial(_problem, dtype, format, size)
                yield Case(f"fp_quantize {name} {format} /{size}", [kernel], make)


def case_values(format: str) -> Tensor:
    """Each group holds the format's largest, so scaling is exact and even a tie has one answer."""
    largest = format_named(format).largest
    x = varied(3, torch.float32) * 2 ** (math.floor(math.log2(largest)) - 1)
    x[::CASE_GROUP_SIZE] = largest
    x[PATTERN_LENGTH // 2 :] /= 4
    return x


def _problem(dtype: torch.dtype, format: str, group_size: int, spread: Spread) -> Problem:
    x = spread(case_values(format).to(dtype))
    return Problem(lambda: [fp_quantize(x, format=format, group_size=group_size)], [x])
