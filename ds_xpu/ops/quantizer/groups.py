"""Quantization groups and their launch plan: groups.hpp, seen from the host."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ds_xpu.ops.core.checks import check_count, check_tensor
from ds_xpu.runtime import kernels
from ds_xpu.runtime.declarations import declared

_CPP = declared("groups.hpp")
_DIVISOR = declared("divisor.hpp")
Divisor: Any = _DIVISOR.Divisor
LongDivisor: Any = _DIVISOR.LongDivisor


MAX_GROUPS = 2**31 - 1

HELD_ELEMENTS = _CPP.HELD_PACKS * _CPP.GPU_CODES_PER_PACK
# Small work-groups start and retire more evenly than large ones.
_LEAST_ITEMS = 128
# Elements for one work-group in the CPU layout, which pays much to start one.
_CPU_RUN = 65536


class Groups(NamedTuple):
    """Equal, consecutive runs of a flattened tensor, and how they are coded."""

    number: int
    size: int
    bits: int
    symmetric: bool

    @property
    def code_bytes(self) -> int:
        return self.number * self.size * self.bits // 8

    @property
    def params_shape(self) -> tuple[int, int]:
        return self.number, 1 if self.symmetric else 2

    def new_outputs(
        self, like: Tensor, shape: tuple[int, ...] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Room for the codes, flat unless given a shape, and for the params."""
        codes = like.new_empty(shape or (self.code_bytes,), dtype=torch.int8)
        return codes, like.new_empty(self.params_shape, dtype=torch.float32)


def codes_per_byte(bits: int) -> int:
    if bits not in (4, 8):
        raise ValueError(f"bits must be 4 or 8, not {bits!r}")
    return 8 // bits


def split(elements: int, number: int, bits: int, symmetric: bool, name: str = "groups") -> Groups:
    """`name` is the argument that `number` came from, for messages."""
    check_count(name, number)
    if number > MAX_GROUPS:
        raise ValueError(f"{name}={number} is past the limit of {MAX_GROUPS}")
    if not elements or elements % number:
        raise ValueError(f"{elements} elements do not split into {name}={number} equal groups")
    size = elements // number
    if size % codes_per_byte(bits):
        raise ValueError(
            f"{name}={number} gives groups of {size}, but bits=4 needs an even group size"
        )
    return Groups(number, size, bits, bool(symmetric))


def check_params(params: Tensor, groups: Groups, device: torch.device) -> None:
    check_tensor("params", params, [torch.float32], device)
    number, columns = groups.params_shape
    if params.numel() != number * columns:
        kind = "symmetric" if groups.symmetric else "asymmetric"
        raise ValueError(
            f"params has {params.numel()} values, "
            f"but {number} {kind} groups need {number * columns}"
        )


def scaled_last_dimension(name: str, tensor: Tensor, times: int, over: int) -> tuple[int, ...]:
    *leading, last = tensor.shape or (1,)
    if last * times % over:
        raise ValueError(f"{name}'s last dimension is {last}, but must be a multiple of {over}")
    return (*leading, last * times // over)


class Teams:
    """Gives each group the fewest work-items that can hold it in registers, or else all."""

    def __init__(
        self, device: torch.device, groups: Groups, elements_per_item: int = HELD_ELEMENTS
    ) -> None:
        geometry = kernels.geometry(device)
        needed = -(-groups.size // elements_per_item)
        shift = min((needed - 1).bit_length(), geometry.items.bit_length() - 1)
        self._items = min(max(1 << shift, _LEAST_ITEMS), geometry.items)
        if geometry.cpu_layout:
            per_core = -(-groups.number // geometry.compute_units)
            per_work_group = min(-(-_CPU_RUN // groups.size), per_core)
        else:
            per_work_group = self._items >> shift
        self.can_hold = not geometry.cpu_layout and needed <= self._items
        self._work_groups = -(-groups.number // per_work_group)
        self.groups = _CPP.Groups(
            size=groups.size,
            number=groups.number,
            team_shift=shift,
            per_work_group=per_work_group,
            symmetric=groups.symmetric,
        )

    def launch(self, kernel: kernels.Kernel, arguments: Any) -> None:
        kernel.launch(arguments, self._work_groups, self._items)


DIVIDEND_LIMIT = 2**31


def divisor(value: int) -> Divisor:
    shift = 31 + (value - 1).bit_length()
    return Divisor(value=value, multiplier=-(-(1 << shift) // value), shift=shift)


def long_divisor(value: int) -> LongDivisor:
    return LongDivisor(value=value, reciprocal=(2**64 - 1) // value)
