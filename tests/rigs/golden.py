"""What DeepSpeed's CUDA kernels computed: see tests/data/README.md."""

import ast
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
import torch

_ARRAYS = numpy.load(Path(__file__).parents[1] / "data" / "deepspeed-0.20.3-cuda.npz")


def cases(op):
    """Pytest parameters, each with the case's `settings` and a field for each of its tensors."""
    prefixes = sorted({key.rpartition("/")[0] for key in _ARRAYS if key.startswith(f"{op}/")})
    assert prefixes
    return [pytest.param(_case(prefix), id=prefix) for prefix in prefixes]


def _case(prefix):
    parts = prefix.split("/")[1:]
    pairs = (part.split("=") for part in parts if "=" in part)
    tensors = {
        key.rpartition("/")[2]: torch.from_numpy(_ARRAYS[key])
        for key in _ARRAYS
        if key.rpartition("/")[0] == prefix
    }
    settings = {name: ast.literal_eval(value) for name, value in pairs}
    return SimpleNamespace(symmetric="sym" in parts, settings=settings, **tensors)
