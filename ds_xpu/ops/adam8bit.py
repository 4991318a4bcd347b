"""Adam with 8-bit moments, on contiguous fp32 or bf16 parameters."""

from ds_xpu.csrc.kernels.adam8bit import Arguments, Row
from ds_xpu.csrc.kernels.adam_update import AdamFactors
from ds_xpu.ops.block_moments import check_codes, check_scales
from ds_xpu.ops.checks import FLOAT_NAMES
from ds_xpu.ops.dispatch import run
from ds_xpu.ops.fallback import optimizers as fallback
from ds_xpu.ops.rows import GRAD, PARAM, Column, Lists, Rows
from ds_xpu.runtime import kernels

COLUMNS = (
    PARAM,
    GRAD,
    Column("moment_code", check=check_codes),
    Column("moment_scale", check=check_scales),
)
# By element size: one pack of codes for each item.
_PACKS_PER_ITEM = {4: 2, 2: 1}


def update(rows: Rows, lists: Lists, factors: AdamFactors, seeds: list[int]) -> None:
    run(lambda: _launch(rows, factors, seeds), lambda: fallback.adam8bit(lists, factors, seeds))


def _launch(rows: Rows, factors: AdamFactors, seeds: list[int]) -> None:
    kernel = kernels.load(rows.device, "adam8bit", f"adam8bit_{FLOAT_NAMES[rows.dtype]}")
    for chunks in rows.chunks(Row, _PACKS_PER_ITEM[rows.dtype.itemsize], seed=seeds):
        chunks.launch(kernel, Arguments(table=chunks.table, lone=chunks.lone, factors=factors))
