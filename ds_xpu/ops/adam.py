"""Fused Adam and AdamW."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ds_xpu.csrc.kernels.adam import Arguments, Row
from ds_xpu.csrc.kernels.adam_update import AdamFactors
from ds_xpu.ops.checks import FLOAT_NAMES
from ds_xpu.ops.dispatch import run
from ds_xpu.ops.factors import adam_factors
from ds_xpu.ops.fallback import optimizers as fallback
from ds_xpu.ops.library import define, is_traced, off_dispatcher
from ds_xpu.ops.rows import GRAD, PARAM, Column, Lists, Rows, update_rows
from ds_xpu.runtime import kernels

COLUMNS = (PARAM, GRAD, Column("exp_avg"), Column("exp_avg_sq"))
# By element size. 16-bit packs take more arithmetic, which a longer chunk overlaps with loads.
_PACKS_PER_ITEM = {4: 1, 2: 2}


@off_dispatcher
def adam_step(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    *,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    step: int,
    weight_decay: float = 0.0,
    decoupled: bool = True,
    bias_correction: bool = True,
    rounding_seeds: Sequence[int] | None = None,
) -> None:
    """Updates parameters and moments in place, in one launch. `decoupled` makes it AdamW.

    `rounding_seeds`, one for each bf16 parameter, turns on stochastic rounding.
    """
    seeds = None if rounding_seeds is None else list(map(_signed, rounding_seeds))
    call = _OP if params and is_traced(params[0]) else _adam_step
    options = (lr, betas, eps, int(step), weight_decay, decoupled, bias_correction, seeds)
    call(params, grads, exp_avgs, exp_avg_sqs, *options)


def _signed(seed: int) -> int:
    """A schema's integers are signed."""
    return (seed + 2**63) % 2**64 - 2**63


def _adam_step(
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    lr: float,
    betas: Sequence[float],
    eps: float,
    step: int,
    weight_decay: float,
    decoupled: bool,
    bias_correction: bool,
    seeds: Sequence[int] | None,
) -> None:
    factors = adam_factors(lr, betas, eps, step, weight_decay, decoupled, bias_correction)
    update_rows(
        COLUMNS,
        (params, grads, exp_avgs, exp_avg_sqs),
        lambda rows, lists: update(rows, lists, factors, _checked_seeds(seeds, lists[0])),
    )


_OP = define(
    "adam_step(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] exp_avgs, "
    "Tensor(c!)[] exp_avg_sqs, float lr, float[] betas, float eps, SymInt step, "
    "float weight_decay, bool decoupled, bool bias_correction, int[]? rounding_seeds) -> ()",
    _adam_step,
    fake=lambda *_: None,
)


def _checked_seeds(seeds: Sequence[int] | None, params: Sequence[Tensor]) -> list[int] | None:
    if seeds is None:
        return None
    if params[0].dtype != torch.bfloat16:
        raise TypeError(f"rounding_seeds is for bf16, but the parameters are {params[0].dtype}")
    if len(seeds) != len(params):
        raise ValueError(f"there are {len(seeds)} rounding_seeds for {len(params)} params")
    return [seed % 2**64 for seed in seeds]


def update(rows: Rows, lists: Lists, factors: AdamFactors, seeds: list[int] | None) -> None:
    """The step on lists that `rows` describes, for a caller that keeps its own plan."""
    run(
        lambda: _launch(rows, factors, seeds),
        lambda: fallback.adam(lists, factors, seeds),
    )


def _launch(rows: Rows, factors: AdamFactors, seeds: list[int] | None) -> None:
    name = f"adam_{FLOAT_NAMES[rows.dtype]}{'_stochastic' if seeds else ''}"
    kernel = kernels.load(rows.device, "adam", name)
    packs = _PACKS_PER_ITEM[rows.dtype.itemsize]
    for chunks in rows.chunks(Row, packs, seed=seeds or [0] * rows.count):
        chunks.launch(kernel, Arguments(table=chunks.table, lone=chunks.lone, factors=factors))
