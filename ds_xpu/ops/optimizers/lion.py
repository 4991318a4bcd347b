"""Fused Lion."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ds_xpu.ops.core.cases import Case, Problem, Spread, cases_for, in_two, varied
from ds_xpu.ops.core.checks import FLOAT_NAMES
from ds_xpu.ops.core.dispatch import run
from ds_xpu.ops.core.library import define, is_traced, off_dispatcher
from ds_xpu.ops.optimizers.elementwise import (
    blend_weights,
    chunks,
    finite,
    update_chunk,
)
from ds_xpu.ops.optimizers.partition import (
    CheckedPartition,
    Partition,
    partition_cases,
    partition_chunks,
    rounding_draws,
)
from ds_xpu.ops.optimizers.rows import GRAD, PARAM, Column, Lists, Rows, update_rows
from ds_xpu.runtime import kernels
from ds_xpu.runtime.declarations import declared

_CPP = declared("lion.cpp")
LionFactors: Any = _CPP.LionFactors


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
        run(lambda: _launch(rows, factors), lambda: _fallback(lists, factors))

    update_rows(_COLUMNS, (params, grads, exp_avgs), update)


_OP = define(
    "lion_step(Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] exp_avgs, float lr, "
    "float[] betas, float weight_decay) -> ()",
    _lion_step,
    fake=lambda *_: None,
)


def _launch(rows: Rows, factors: LionFactors) -> None:
    kernel = kernels.load(rows.device, "lion", f"lion_{FLOAT_NAMES[rows.dtype]}")
    for plan in rows.chunks(_CPP.Row, packs_per_item=1):
        plan.launch(kernel, _CPP.Arguments(table=plan.table, lone=plan.lone, factors=factors))


@off_dispatcher
def partition_lion_step(
    partition: Partition,
    exp_avg: Tensor,
    *,
    lr: float,
    betas: tuple[float, float],
    weight_decay: float = 0.0,
    step: int = 1,
    rounding_seed: int = 0,
) -> None:
    """`step` and `rounding_seed` choose the noise that rounds a bf16 master."""
    factors = lion_factors(lr, betas, weight_decay)
    checked = CheckedPartition(partition, exp_avg=exp_avg)
    seed, step = rounding_seed % 2**64, int(step) % 2**32
    state = _CPP.PartitionState(param=checked.master, exp_avg=exp_avg, seed=seed)
    arguments = partial(_CPP.PartitionArguments, state=state, factors=factors, step=step)
    run(
        lambda: checked.launch("lion", arguments),
        lambda: _partition_fallback(checked, exp_avg, factors, seed, step),
    )
    checked.mark_written()


def lion_factors(lr: float, betas: Sequence[float], weight_decay: float) -> LionFactors:
    return LionFactors(**blend_weights(betas), lr=lr, lr_times_decay=lr * weight_decay)


def lion_update(a: LionFactors, p: Tensor, g: Tensor, m: Tensor) -> list[Tensor]:
    direction = (a.beta1 * m + a.one_minus_beta1 * g).sign()
    change = a.lr * direction + a.lr_times_decay * finite(p)
    return [p - change, a.beta2 * m + a.one_minus_beta2 * g]


def _fallback(lists: Lists, a: LionFactors) -> None:
    for row in zip(*lists, strict=True):
        for _, chunk in chunks(row):
            update_chunk(partial(lion_update, a), chunk)


def _partition_fallback(
    partition: CheckedPartition, exp_avg: Tensor, a: LionFactors, seed: int, step: int
) -> None:
    for start, chunk in partition_chunks(partition, exp_avg):
        draws = rounding_draws(seed, step, start, chunk[0])
        update_chunk(partial(lion_update, a), chunk, draws)


# The blends are exact, so that rounding cannot change the sign of one.
_CASE_BETAS = (0.5, 0.75)


@cases_for("lion")
def _cases() -> Iterator[Case]:
    yield from partition_cases("partition_lion", _partition_optimizer, varied(5, torch.float32))
    for dtype, name in FLOAT_NAMES.items():
        yield Case(f"lion {name}", [f"lion_{name}"], partial(_problem, dtype))


def _problem(dtype: torch.dtype, spread: Spread) -> Problem:
    p, g, m = (spread(varied(stride, dtype)) for stride in (3, 5, 7))
    lists = in_two(p, g, m)

    def run() -> tuple[Tensor, ...]:
        lion_step(*lists, lr=0.25, betas=_CASE_BETAS, weight_decay=0.5)
        return p, m

    return Problem(run, (p, g, m))


def _partition_optimizer(
    dtype: torch.dtype, spread: Spread
) -> tuple[list[Tensor], Callable[[Partition], None]]:
    m = spread(varied(7, dtype))
    return [m], lambda partition: partition_lion_step(
        partition, m, lr=0.25, betas=_CASE_BETAS, weight_decay=0.5
    )
