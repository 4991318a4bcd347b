"""Group-wise quantization to small floats, in the format of DeepSpeed's CUDA FP quantizer."""

import torch
from torch import Tensor

from ds_xpu.csrc.kernels.fp_quantize import Arguments
from ds_xpu.csrc.kernels.groups import GPU_CODES_PER_PACK
from ds_xpu.csrc.kernels.pack import PACK_BYTES
from ds_xpu.ops.checks import FLOAT_NAMES, check_has_memory, check_tensor, readable
from ds_xpu.ops.dispatch import run
from ds_xpu.ops.fallback import fp_quantizer as fallback
from ds_xpu.ops.groups import Groups, Teams
from ds_xpu.ops.library import define
from ds_xpu.ops.minifloat import Format, check_out, format_named
from ds_xpu.runtime import kernels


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
        run(_launch, fallback.quantize, readable("x", x), out, coding, groups, seed)


def _fake(x: Tensor, out: Tensor, format: str, group_size: int, seed: int | None) -> None:
    _checked(x, out, format, group_size, seed)


_FP_QUANTIZE = define(
    "fp_quantize(Tensor x, Tensor(a!) rows, str format, SymInt group_size, SymInt? seed) -> ()",
    _fp_quantize,
    _fake,
)


def _launch(x: Tensor, rows: Tensor, coding: Format, groups: Groups, seed: int | None) -> None:
    teams = Teams(x.device, groups)
    aligned = groups.size % GPU_CODES_PER_PACK == 0 and x.data_ptr() % PACK_BYTES == 0
    whole_words = coding.row_bytes(groups.size) % 4 == 0 and rows.data_ptr() % 4 == 0
    held = teams.can_hold and aligned and whole_words and x.dtype != torch.float32
    name = f"fp_quantize_{FLOAT_NAMES[x.dtype]}_fp{coding.bits}_{'held' if held else 'streamed'}"
    arguments = Arguments(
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
