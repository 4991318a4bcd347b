"""Adam with 8-bit moments, on contiguous fp32 or bf16 parameters."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from ds_xpu.ops.core import noise
from ds_xpu.ops.core.cases import (
    NATIVE_TOLERANCE,
    Case,
    Problem,
    Spread,
    cases_for,
    positions,
    varied,
)
from ds_xpu.ops.core.checks import FLOAT_NAMES
from ds_xpu.ops.core.dispatch import run
from ds_xpu.ops.optimizers import block_moments
from ds_xpu.ops.optimizers.adam import AdamFactors, adam_factors, adam_update
from ds_xpu.ops.optimizers.block_moments import check_codes, check_scales
from ds_xpu.ops.optimizers.elementwise import CHUNK, chunks
from ds_xpu.ops.optimizers.partition import (
    CheckedPartition,
    Partition,
    partition_cases,
    partition_chunks,
)
from ds_xpu.ops.optimizers.rows import GRAD, PARAM, Column, Lists, Rows, update_rows
from ds_xpu.runtime import kernels
from ds_xpu.runtime.declarations import declared

_CPP = declared("adam8bit.cpp")


COLUMNS = (
    PARAM,
    GRAD,
    Column("moment_code", check=check_codes),
    Column("moment_scale", check=check_scales),
)
# By element size: one pack of codes for each item.
_PACKS_PER_ITEM = {4: 2, 2: 1}


def update(rows: Rows, lists: Lists, factors: AdamFactors, seeds: list[int]) -> None:
    run(lambda: _launch(rows, factors, seeds), lambda: _fallback(lists, factors, seeds))


def _launch(rows: Rows, factors: AdamFactors, seeds: list[int]) -> None:
    kernel = kernels.load(rows.device, "adam8bit", f"adam8bit_{FLOAT_NAMES[rows.dtype]}")
    for plan in rows.chunks(_CPP.Row, _PACKS_PER_ITEM[rows.dtype.itemsize], seed=seeds):
        plan.launch(kernel, _CPP.Arguments(table=plan.table, lone=plan.lone, factors=factors))


# By the master's element size. Two packs of fp32 go with one of codes, and bf16 is bound by
# arithmetic, which long chunks spare.
_PARTITION_PACKS_PER_ITEM = {4: 2, 2: 16}


def update_partition(
    partition: Partition, codes: Tensor, scales: Tensor, factors: AdamFactors, seed: int
) -> None:
    checked = CheckedPartition(partition)
    check_codes("moment_codes", codes, checked.master)
    check_scales("moment_scales", scales, checked.master)
    state = _CPP.PartitionState(
        param=checked.master, moment_code=codes, moment_scale=scales, seed=seed
    )
    arguments = partial(_CPP.PartitionArguments, state=state, factors=factors)
    run(
        lambda: checked.launch("adam8bit", arguments, _PARTITION_PACKS_PER_ITEM),
        lambda: _partition_fallback(checked, codes, scales, factors, seed),
    )
    checked.mark_written()


def _update_chunk(
    param: Tensor,
    grad: Tensor,
    codes: Tensor,
    scales: Tensor,
    start: int,
    a: AdamFactors,
    seed: int,
) -> None:
    """`param` and `grad` are elements `start` onwards of what `codes` and `scales` stand for."""
    blocks = slice(start // _CPP.BLOCK_SIZE, (start + CHUNK) // _CPP.BLOCK_SIZE)
    moments = block_moments.decode(codes[blocks], scales[blocks], len(param))
    p, m, v = adam_update(a, param.float(), grad.float(), *moments)
    p_draws, m_draws, v_draws = noise.draws(seed, a.step, start, p, _CPP.ELEMENTS_PER_HASH)
    param.copy_(noise.round_to_bf16(p, p_draws) if param.dtype == torch.bfloat16 else p)
    block_moments.encode(m, v, codes[blocks], scales[blocks], (m_draws, v_draws))


def _fallback(lists: Lists, a: AdamFactors, seeds: list[int]) -> None:
    for param, grad, codes, scales, seed in zip(*lists, seeds, strict=True):
        for start, (weights, grads) in chunks([param, grad]):
            _update_chunk(weights, grads, codes, scales, start, a, seed)


def _partition_fallback(
    partition: CheckedPartition, codes: Tensor, scales: Tensor, a: AdamFactors, seed: int
) -> None:
    for start, (master, grad) in partition_chunks(partition):
        _update_chunk(master, grad, codes, scales, start, a, seed)


_CASE_FACTORS = adam_factors(0.25, (0.5, 0.75), 1e-8, 3, 0.5, True, True)


@cases_for("adam8bit")
def _cases() -> Iterator[Case]:
    yield from partition_cases("partition_adam8bit", _partition_optimizer, _case_gradients())
    for dtype in (torch.float32, torch.bfloat16):
        name = FLOAT_NAMES[dtype]
        yield Case(
            f"adam8bit {name}", [f"adam8bit_{name}"], partial(_problem, dtype), NATIVE_TOLERANCE
        )


# The old and new moments of these cases all have codes of their own, so noise changes none.
def _case_gradients() -> Tensor:
    """Powers of two, whose range differs from block to block."""
    exponents = positions() % 3 + positions() // _CPP.BLOCK_SIZE % 5
    return varied(5, torch.float32).sign() / (1 << exponents).float()


def _case_moments(spread: Spread) -> list[Tensor]:
    """Their codes and scales."""
    g = _case_gradients()
    m, v = g * (positions() % 5 - 2).float() / 2, g * g * (positions() % 7 % 3 + 1).float()
    codes, scales = block_moments.zeros(g)
    block_moments.encode(m, v, codes, scales)
    return [spread(codes.view(-1)).view(-1, _CPP.BLOCK_SIZE), spread(scales)]


def _problem(dtype: torch.dtype, spread: Spread) -> Problem:
    p, g, state = (
        spread(varied(3, dtype)),
        spread(_case_gradients().to(dtype)),
        _case_moments(spread),
    )

    def run() -> list[Tensor]:
        lists = [[tensor] for tensor in (p, g, *state)]
        update_rows(COLUMNS, lists, partial(update, factors=_CASE_FACTORS, seeds=[1]))
        return [p, *state]

    return Problem(run, [p, g, *state])


def _partition_optimizer(
    _: torch.dtype, spread: Spread
) -> tuple[list[Tensor], Callable[[Partition], None]]:
    codes, scales = _case_moments(spread)
    return [codes, scales], lambda partition: update_partition(
        partition, codes, scales, _CASE_FACTORS, seed=1
    )
