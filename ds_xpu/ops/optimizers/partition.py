"""A ZeRO partition, checked and planned: partition.hpp, seen from the host."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_xpu.ops.core import noise, table
from ds_xpu.ops.core.cases import NATIVE_TOLERANCE, Case, Problem, Spread, in_two, varied
from ds_xpu.ops.core.checks import FLOAT_NAMES, check_plain, check_tensor
from ds_xpu.ops.core.pieces import pieces_table, size_of
from ds_xpu.ops.optimizers.elementwise import (
    chunks,
)
from ds_xpu.runtime import kernels
from ds_xpu.runtime.declarations import declared

_CPP = declared("partition.hpp")
Flat: Any = _CPP.Flat


# The gradients and the weights that go with each type of master.
_GRAD_TYPES = {torch.float32: list(FLOAT_NAMES), torch.bfloat16: [torch.bfloat16, torch.float32]}
_WEIGHT_TYPES = {torch.float32: list(FLOAT_NAMES), torch.bfloat16: [torch.bfloat16]}
_COPY_TYPES = {
    torch.float32: _CPP.FP32_COPY,
    torch.float16: _CPP.FP16_COPY,
    torch.bfloat16: _CPP.BF16_COPY,
}
# By the master's element size. An fp32 pass has time to search for every chunk's gradient while it
# waits on memory. A bf16 one has less, so its chunks are longer.
_PACKS_PER_ITEM = {4: 1, 2: 4}


class Partition(NamedTuple):
    master: Tensor  # flat; bf16 rounds stochastically
    # Pieces of one dtype, end to end. An int is that many zeros, and so is a shortfall at the end.
    grads: Sequence[Tensor | int]
    grad_scale: float  # multiplies every gradient
    weight: Tensor | None  # the model's flat copy, which may be shorter; None if that is `master`


class CheckedPartition:
    def __init__(self, partition: Partition, **moments: Tensor) -> None:
        """`moments` are those that are stored as the master is."""
        self.master, self.grads, self.grad_scale, self.weight = partition
        check_plain("master", self.master, _GRAD_TYPES)
        self.device, size = self.master.device, self.master.numel()
        for name, moment in moments.items():
            check_plain(name, moment, [self.master.dtype], self.device)
            if moment.numel() != size:
                raise ValueError(f"{name} has {moment.numel()} elements, but the master {size}")
        if self.weight is not None:
            check_plain("weight", self.weight, _WEIGHT_TYPES[self.master.dtype], self.device)
            if self.weight.numel() > size:
                raise ValueError(f"weight has {self.weight.numel()} elements, the master {size}")

        first = next((piece for piece in self.grads if not isinstance(piece, int)), self.master)
        check_tensor("grads", first, _GRAD_TYPES[self.master.dtype])
        self.grad_dtype = first.dtype
        for index, piece in enumerate(self.grads):
            if not isinstance(piece, int):
                check_plain(f"grads[{index}]", piece, [self.grad_dtype], self.device)
            elif piece < 0:
                raise ValueError(f"grads[{index}] stands for {piece} zeros")
        self.starts = list(accumulate(map(size_of, self.grads), initial=0))
        if self.starts[-1] > size:
            raise ValueError(f"grads has {self.starts[-1]} elements, but the master {size}")

    def launch(
        self,
        stem: str,
        arguments_with: Callable[[Flat], Any],
        packs_per_item: Mapping[int, int] = _PACKS_PER_ITEM,
    ) -> None:
        types = f"{FLOAT_NAMES[self.master.dtype]}_{FLOAT_NAMES[self.grad_dtype]}"
        kernel = kernels.load(self.device, stem, f"partition_{stem}_{types}")
        size = self.master.numel()
        if not size:
            return
        flat = Flat(
            size=size,
            pieces=pieces_table(self.device, self.grads),
            copy=self.weight,
            copy_size=0 if self.weight is None else self.weight.numel(),
            copy_type=_CPP.FP32_COPY if self.weight is None else _COPY_TYPES[self.weight.dtype],
            piece_count=len(self.starts),
            chunk_size=table.chunk_size(
                self.device, self.master.dtype, packs_per_item[self.master.itemsize]
            ),
            grad_scale=self.grad_scale,
        )
        work_groups = -(-size // flat.chunk_size)
        kernel.launch(arguments_with(flat), work_groups, kernels.geometry(self.device).items)

    def mark_written(self) -> None:
        """Lets autograd notice a backward pass through weights that have since changed."""
        torch.autograd.graph.increment_version(self.master if self.weight is None else self.weight)


def rounding_draws(seed: int, step: int, start: int, master: Tensor) -> tuple[Tensor, ...] | None:
    return noise.draws(seed, step, start, master) if master.dtype == torch.bfloat16 else None


def partition_chunks(
    partition: CheckedPartition, *moments: Tensor
) -> Iterator[tuple[int, list[Tensor]]]:
    """Master, scaled gradient and moments. The weights are written after each chunk's update."""
    for start, (master, *rest) in chunks([partition.master, *moments]):
        yield start, [master, _gradient(partition, start, len(master)), *rest]
        if partition.weight is not None:
            weight = partition.weight.view(-1)[start : start + len(master)]
            weight.copy_(master[: len(weight)])


def _gradient(partition: CheckedPartition, start: int, size: int) -> Tensor:
    gradient = partition.master.new_zeros(size, dtype=torch.float32)
    first, end = (bisect_right(partition.starts, at) for at in (start, start + size - 1))
    pieces = slice(first - 1, end)
    for at, piece in zip(partition.starts[pieces], partition.grads[pieces], strict=False):
        if isinstance(piece, Tensor):
            part = piece.view(-1)[max(start - at, 0) : start + size - at]
            gradient[max(at - start, 0) :][: len(part)] = part
    return gradient.mul_(partition.grad_scale)


# Makes the state for a master's dtype, and returns it with the step that updates it.
CaseOptimizer = Callable[[torch.dtype, Spread], tuple[list[Tensor], Callable[[Partition], None]]]


def partition_cases(stem: str, optimizer: CaseOptimizer, gradients: Tensor) -> Iterator[Case]:
    pairs = [(torch.float32, dtype) for dtype in FLOAT_NAMES]
    for dtypes in (*pairs, (torch.bfloat16, torch.float32), (torch.bfloat16, torch.bfloat16)):
        names = [stem, *(FLOAT_NAMES[dtype] for dtype in dtypes)]
        make = partial(_partition_problem, optimizer, gradients, *dtypes)
        yield Case(" ".join(names), ["_".join(names)], make, NATIVE_TOLERANCE)


def _partition_problem(
    optimizer: CaseOptimizer,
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
