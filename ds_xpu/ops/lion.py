"""Fused Lion."""

from collections.abc import Sequence

from torch import Tensor

from ds_xpu.csrc.kernels.lion import Arguments, Row
from ds_xpu.csrc.kernels.lion_update import LionFactors
from ds_xpu.ops.checks import FLOAT_NAMES
from ds_xpu.ops.dispatch import run
from ds_xpu.ops.factors import lion_factors
from ds_xpu.ops.fallback import optimizers as fallback
from ds_xpu.ops.library import define, is_traced, off_dispatcher
from ds_xpu.ops.rows import GRAD, PARAM, Column, Lists, Rows, update_rows
from ds_xpu.runtime import kernels

_COLUMNS = (PARAM, GRAD, Column("exp_avg"))


@off_dispatcher
def lion_step(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    *,
    lr: float,
    betas: tuple[float, float],
    weight_decay: float = 0.0,
) -> None:
    """Updates parameters and moments in place, in one launch."""
    call = _OP if params and is_traced(params[0]) else _lion_step
    call(params, grads, exp_avgs, lr, betas, weight_decay)


def _lion_step(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    lr: float,
    betas: Sequence[float],
    weight_decay: float,
) -> None:
    factors = lion_factors(lr, betas, weight_decay)

    def update(rows: Rows, lists: Lists) -> None:
        run(lambda: _launch(rows, factors), lambda: fallback.lion(lists, factors))

    update_rows(_COLUMNS, (params, grads, exp_avgs), update)


_OP = define(
    "lion_step(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] exp_avgs, float lr, "
    "float[] betas, float weight_decay) -> ()",
    _lion_step,
    fake=lambda *_: None,
)


def _launch(rows: Rows, factors: LionFactors) -> None:
    kernel = kernels.load(rows.device, "lion", f"lion_{FLOAT_NAMES[rows.dtype]}")
    for chunks in rows.chunks(Row, packs_per_item=1):
        chunks.launch(kernel, Arguments(table=chunks.table, lone=chunks.lone, factors=factors))
