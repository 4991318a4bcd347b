"""The old and new moments all have codes of their own, so the rounding noise changes none."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from ds_xpu.csrc.kernels.block_moments import BLOCK_SIZE
from ds_xpu.ops import adam8bit, block_moments
from ds_xpu.ops.cases import NATIVE_TOLERANCE, Case, Problem, Spread, positions, varied
from ds_xpu.ops.checks import FLOAT_NAMES
from ds_xpu.ops.factors import adam_factors
from ds_xpu.ops.rows import update_rows

FACTORS = adam_factors(0.25, (0.5, 0.75), 1e-8, 3, 0.5, True, True)


def cases() -> Iterator[Case]:
    for dtype in (torch.float32, torch.bfloat16):
        name = FLOAT_NAMES[dtype]
        yield Case(
            f"adam8bit {name}", [f"adam8bit_{name}"], partial(_step, dtype), NATIVE_TOLERANCE
        )


def gradients() -> Tensor:
    """Powers of two, whose range differs from block to block."""
    exponents = positions() % 3 + positions() // BLOCK_SIZE % 5
    return varied(5, torch.float32).sign() / (1 << exponents).float()


def moments(spread: Spread) -> list[Tensor]:
    """Their codes and scales."""
    g = gradients()
    m, v = g * (positions() % 5 - 2).float() / 2, g * g * (positions() % 7 % 3 + 1).float()
    codes, scales = block_moments.zeros(g)
    block_moments.encode(m, v, codes, scales)
    return [spread(codes.view(-1)).view(-1, BLOCK_SIZE), spread(scales)]


def _step(dtype: torch.dtype, spread: Spread) -> Problem:
    p, g, state = spread(varied(3, dtype)), spread(gradients().to(dtype)), moments(spread)

    def run() -> list[Tensor]:
        lists = [[tensor] for tensor in (p, g, *state)]
        update_rows(adam8bit.COLUMNS, lists, partial(adam8bit.update, factors=FACTORS, seeds=[1]))
        return [p, *state]

    return Problem(run, [p, g, *state])
