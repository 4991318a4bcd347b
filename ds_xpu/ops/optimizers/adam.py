"""Fused Adam and AdamW."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ds_xpu.ops.core import noise
from ds_xpu.ops.core.cases import NATIVE_TOLERANCE, Case, Problem, Spread, cases_for, in_two, varied
from ds_xpu.ops.core.checks import FLOAT_NAMES
from ds_xpu.ops.core.dispatch import run
from ds_xpu.ops.core.library import define, is_traced, off_dispatcher
from ds_xpu.ops.optimizers.elementwise import (
    bias_corrections,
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

_CPP = declared("adam.cpp")
AdamFactors: Any = _CPP.AdamFactors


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
    """The step on lists that `rows` describes."""
    run(
        lambda: _launch(rows, factors, seeds),
        lambda: _fallback(lists, factors, seeds),
    )


def _launch(rows: Rows, factors: AdamFactors, seeds: list[int] | None) -> None:
    name = f"adam_{FLOAT_NAMES[rows.dtype]}{'_stochastic' if seeds else ''}"
    kernel = kernels.load(rows.device, "adam", name)
    packs = _PACKS_PER_ITEM[rows.dtype.itemsize]
    for plan in rows.chunks(_CPP.Row, packs, seed=seeds or [0] * rows.count):
        plan.launch(kernel, _CPP.Arguments(table=plan.table, lone=plan.lone, factors=factors))


@off_dispatcher
def partition_adam_step(
    partition: Partition,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    *,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    step: int,
    weight_decay: float = 0.0,
    decoupled: bool = True,
    bias_correction: bool = True,
    rounding_seed: int = 0,
) -> None:
    factors = adam_factors(lr, betas, eps, step, weight_decay, decoupled, bias_correction)
    update_partition(partition, exp_avg, exp_avg_sq, factors, rounding_seed % 2**64)


def update_partition(
    partition: Partition, exp_avg: Tensor, exp_avg_sq: Tensor, factors: AdamFactors, seed: int
) -> None:
    checked = CheckedPartition(partition, exp_avg=exp_avg, exp_avg_sq=exp_avg_sq)
    state = _CPP.PartitionState(
        param=checked.master, exp_avg=exp_avg, exp_avg_sq=exp_avg_sq, seed=seed
    )
    run(
        lambda: checked.launch(
            "adam", partial(_CPP.PartitionArguments, state=state, factors=factors)
        ),
        lambda: _partition_fallback(checked, exp_avg, exp_avg_sq, factors, seed),
    )
    checked.mark_written()


def adam_factors(
    lr: float,
    betas: Sequence[float],
    eps: float,
    step: int,
    weight_decay: float,
    decoupled: bool = True,
    bias_correction: bool = True,
) -> AdamFactors:
    weights = blend_weights(betas)
    c1, c2 = bias_corrections(betas, step, bias_correction)
    return AdamFactors(
        **weights,
        step_size=lr / c1,
        inverse_root_c2=c2**-0.5,
        eps=eps,
        l2_decay=0.0 if decoupled else weight_decay,
        lr_times_decay=lr * weight_decay if decoupled else 0.0,
        step=int(step) % 2**32,
    )


def adam_update(a: AdamFactors, p: Tensor, g: Tensor, m: Tensor, v: Tensor) -> list[Tensor]:
    """The new weights and moments, from old ones in fp32."""
    decaying = finite(p)
    g = g + a.l2_decay * decaying
    m = a.beta1 * m + a.one_minus_beta1 * g
    v = a.beta2 * v + a.one_minus_beta2 * g * g
    change = a.step_size * m / (v.sqrt() * a.inverse_root_c2 + a.eps) + a.lr_times_decay * decaying
    return [p - change, m, v]


def _fallback(lists: Lists, a: AdamFactors, seeds: list[int] | None) -> None:
    for index, row in enumerate(zip(*lists, strict=True)):
        for start, chunk in chunks(row):
            draws = noise.draws(seeds[index], a.step, start, chunk[0]) if seeds else None
            update_chunk(partial(adam_update, a), chunk, draws)


def _partition_fallback(
    partition: CheckedPartition, exp_avg: Tensor, exp_avg_sq: Tensor, a: AdamFactors, seed: int
) -> None:
    for start, chunk in partition_chunks(partition, exp_avg, exp_avg_sq):
        draws = rounding_draws(seed, a.step, start, chunk[0])
        update_chunk(partial(adam_update, a), chunk, draws)


@cases_for("adam")
def _cases() -> Iterator[Case]:
    yield from partition_cases("partition_adam", _partition_optimizer, varied(5, torch.float32))
    for dtype, name in FLOAT_NAMES.items():
        yield Case(
            f"adam {name}", [f"adam_{name}"], partial(_problem, dtype, None), NATIVE_TOLERANCE
        )
    stochastic = partial(_problem, torch.bfloat16, [1, 2])
    yield Case("adam bf16 stochastic", ["adam_bf16_stochastic"], stochastic, NATIVE_TOLERANCE)


def _problem(dtype: torch.dtype, seeds: list[int] | None, spread: Spread) -> Problem:
    p, g, m = (spread(varied(stride, dtype)) for stride in (3, 5, 7))
    v = spread(varied(11, dtype).abs() + 1)
    lists = in_two(p, g, m, v)

    def run() -> tuple[Tensor, ...]:
        adam_step(
            *lists,
            lr=0.25,
            betas=(0.6, 0.7),
            eps=1e-8,
            step=3,
            weight_decay=0.5,
            rounding_seeds=seeds,
        )
        return p, m, v

    return Problem(run, (p, g, m, v))


def _partition_optimizer(
    dtype: torch.dtype, spread: Spread
) -> tuple[list[Tensor], Callable[[Partition], None]]:
    m, v = spread(varied(7, dtype)), spread(varied(11, dtype).abs() + 1)
    return [m, v], lambda partition: partition_adam_step(
        partition, m, v, lr=0.25, betas=(0.6, 0.7), eps=1e-8, step=3, weight_decay=0.5
    )
