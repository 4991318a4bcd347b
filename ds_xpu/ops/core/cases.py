"""A small problem for every kernel, whose answer is what torch's ops make of it on the CPU.

Each op lists its own, with `cases_for`. They serve the check at first use, the
self-test, the tests on Intel's driver and the count of instructions. Inputs repeat a pattern, so a
large problem is made and checked without leaving the device.

A case draws no random numbers, and names the dtype and device of all it makes: it may run inside
DeepSpeed's `zero.Init`, which changes the defaults of torch's constructors.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ds_xpu.ops.core.dispatch import torch_ops_only
from ds_xpu.runtime.programs import PROGRAMS

PATTERN_LENGTH = 1 << 15
LEAST_REPEATS = 4  # any other number of them is a multiple of this
_TOLERANCE = 1e-5
# For an update that takes the hardware's own root and reciprocal, whose precision SYCL leaves open.
NATIVE_TOLERANCE = 1e-3

# Repeats a pattern on the device.
Spread = Callable[[Tensor], Tensor]


class Problem(NamedTuple):
    run: Callable[[], Sequence[Tensor]]  # the first call's results are the ones checked
    read: Sequence[Tensor]  # with the results, the bytes that the op has to move


class Case(NamedTuple):
    name: str
    kernels: Sequence[str]  # those that it launches on a GPU
    make: Callable[[Spread], Problem]
    tolerance: float = _TOLERANCE  # absolute, beside the rounding of each result's dtype

    def on(self, device: torch.device | str, repeats: int = LEAST_REPEATS) -> Problem:
        return self.make(lambda pattern: pattern.to(device).repeat(repeats))

    def check(self, results: Sequence[Tensor]) -> None:
        """Raises ArithmeticError unless these are the results, but for rounding."""
        with torch_ops_only():
            answers = self.on("cpu").run()
        for result, answer in zip(results, answers, strict=True):
            wanted = answer.flatten().to(result.device)
            rows = result.reshape(-1, len(wanted))
            right = rows == wanted
            if answer.is_floating_point():
                rounding = max(2 * torch.finfo(answer.dtype).eps, _TOLERANCE)
                right = torch.isclose(rows.float(), wanted.float(), rounding, self.tolerance)
            if wrong := int((~right).sum()):
                raise ArithmeticError(f"{wrong} of {result.numel()} values are wrong")


CaseMaker = Callable[[], Iterator[Case]]
_makers: dict[str, CaseMaker] = {}


def cases_for(stem: str) -> Callable[[CaseMaker], CaseMaker]:
    """Marks the function that lists the cases of the kernels in `stem`.cpp."""
    return lambda make: _makers.setdefault(stem, make)


def cases_of(stem: str) -> list[Case]:
    return list(_makers[stem]()) if stem in _makers else []


def all_cases() -> list[Case]:
    return [case for each in PROGRAMS if not each.cpu_layout for case in cases_of(each.stem)]


def positions() -> Tensor:
    return torch.arange(PATTERN_LENGTH, dtype=torch.int64, device="cpu")


def varied(stride: int, dtype: torch.dtype) -> Tensor:
    """Values from -2 to 2, never 0, that every dtype holds exactly. Each stride gives others."""
    return ((positions() * stride % 251 * 2 - 251).float() / 128).to(dtype)


def in_two(*tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """Each as a long tensor and a short misaligned one, which takes a kernel through its table."""
    return [tensor.split([len(tensor) - 1003, 1003]) for tensor in tensors]
