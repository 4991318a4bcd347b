"""What the cases of the kernels on a ZeRO partition share."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from ds_xpu.ops.cases import NATIVE_TOLERANCE, Case, Problem, Spread, in_two, varied
from ds_xpu.ops.checks import FLOAT_NAMES
from ds_xpu.ops.partition import Partition

# Makes the state for a master's dtype, and returns it with the step that updates it.
Optimizer = Callable[[torch.dtype, Spread], tuple[list[Tensor], Callable[[Partition], None]]]


def partition_cases(stem: str, optimizer: Optimizer, gradients: Tensor) -> Iterator[Case]:
    pairs = [(torch.float32, dtype) for dtype in FLOAT_NAMES]
    for dtypes in (*pairs, (torch.bfloat16, torch.float32), (torch.bfloat16, torch.bfloat16)):
        names = [stem, *(FLOAT_NAMES[dtype] for dtype in dtypes)]
        make = partial(_step, optimizer, gradients, *dtypes)
        yield Case(" ".join(names), ["_".join(names)], make, NATIVE_TOLERANCE)


def _step(
    optimizer: Optimizer,
    gradients: Tensor,
    master_dtype: torch.dtype,
    grad_dtype: torch.dtype,
    spread: Spread,
) -> Problem:
    master, grad = spread(varied(3, master_dtype)), spread((4 * gradients).to(grad_dtype))
    copies = [torch.zeros_like(grad)] if grad_dtype.itemsize < master_dtype.itemsize else []
    partition = Partition(master, in_two(grad)[0], 1 / 4, copies[0] if copies else None)
    state, step = optimizer(master_dtype, spread)

    def run() -> list[Tensor]:
        step(partition)
        return [master, *state, *copies]

    return Problem(run, [master, grad, *state])
