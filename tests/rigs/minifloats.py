"""The FP quantizer's formats from their definition, in float64, and CUDA's outputs."""

from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
import torch

from tests.rigs.ops import randn

LARGEST = {"e4m3": 480, "e5m2": 114688, "e3m2": 28, "e4m7": 510, "e2m1": 6}


def width(format):
    return 1 + int(format[1]) + int(format[3])


def code_values(format):
    """What each code stands for. The positive half rises."""
    exponent_bits, steps = int(format[1]), 2 ** int(format[3])
    bias = 2 ** (exponent_bits - 1) - 1
    positive = [
        (min(exponent, 1) + mantissa / steps) * 2.0 ** (max(exponent, 1) - bias)
        for exponent in range(2**exponent_bits)
        for mantissa in range(steps)
    ]
    return torch.tensor([*positive, *(-value for value in positive)], dtype=torch.float64)


def to_rows(codes, scales, format):
    bits = codes.numpy()[..., None] >> numpy.arange(width(format)) & 1
    stream = numpy.packbits(bits.reshape(len(codes), -1), axis=1, bitorder="little")
    return torch.cat([torch.from_numpy(stream), scales.view(torch.uint8)], dim=1)


def from_rows(rows, format, group_size):
    """The codes and the column of scales."""
    rows, used = rows.cpu().numpy(), group_size * width(format)
    bits = numpy.unpackbits(rows[:, :-4], axis=1, bitorder="little").astype("int64")
    assert not bits[:, used:].any()
    codes = bits[:, :used].reshape(len(rows), group_size, -1) @ 2 ** numpy.arange(width(format))
    return torch.from_numpy(codes), torch.from_numpy(rows[:, -4:].copy().view("<f4"))


def decode(rows, format, group_size):
    codes, scales = from_rows(rows, format, group_size)
    return code_values(format)[codes] * scales


def neighbours(x, format):
    """The values with a code next below and above each magnitude, in x's own scale."""
    magnitudes = x.double().abs()
    scales = magnitudes.amax(dim=1, keepdim=True) / LARGEST[format]
    levels = code_values(format).chunk(2)[0]
    above = torch.searchsorted(levels, magnitudes / scales).clamp(1, len(levels) - 1)
    return levels[above - 1] * scales, levels[above] * scales


def golden(format, group_size):
    """See tests/data/README.md."""
    arrays = numpy.load(Path(__file__).parents[1] / "data" / "deepspeed-0.20.3-cuda-fp.npz")
    keys = {name: f"{format}_g{group_size}/{name}" for name in ("x", "packed", "back")}
    return SimpleNamespace(**{name: torch.from_numpy(arrays[key]) for name, key in keys.items()})


every_format = pytest.mark.parametrize("format", LARGEST)


def spread_out(*shape, dtype=torch.bfloat16):
    """Magnitudes over many octaves, so that every format meets its subnormals."""
    return (randn(*shape) * (4 * randn(*shape, seed=1)).clamp(max=5).exp2()).to(dtype)
