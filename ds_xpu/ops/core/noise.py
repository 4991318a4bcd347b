"""Stochastic rounding with the noise of noise.hpp."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from ds_xpu.runtime.declarations import declared

_CPP = declared("noise.hpp")

Word = TypeVar("Word", int, Tensor)
_WORD = 0xFFFFFFFF


def scramble(x: Word) -> Word:
    x = x & _WORD
    x = ((x ^ (x >> 16)) * _CPP.FIRST_MULTIPLIER) & _WORD
    x = ((x ^ (x >> 13)) * _CPP.SECOND_MULTIPLIER) & _WORD
    return x ^ (x >> 16)


def draws(
    seed: int, step: int | Tensor, start: int, like: Tensor, sharing: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """Three draws of 16 bits for each element of `like`, which are elements `start` onwards."""
    element = torch.arange(start, start + like.numel(), device=like.device)
    key: Any = scramble(scramble(seed) + (seed >> 32))
    key = scramble(key + step)
    hashed = scramble(element // sharing % (2**32 // sharing) ^ scramble(key + (element >> 32)))
    offset = element % sharing * _CPP.GOLDEN_RATIO
    first_two, third = hashed + offset & _WORD, hashed * _CPP.GOLDEN_RATIO + offset & _WORD
    return first_two >> 16, first_two & 0xFFFF, third >> 16


def round_to_bf16(values: Tensor, noise: Tensor) -> Tensor:
    rounded = ((values.view(torch.int32) + noise.int()) & -0x10000).view(torch.float32)
    return torch.where(values.isnan(), values, rounded)
