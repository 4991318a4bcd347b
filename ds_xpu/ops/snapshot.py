"""Notices, at little cost, that a list of tensors is no longer laid out as it was."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def layout_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A function of as many tensors: do they have these types, devices, sizes and strides?

    It holds no tensor. One loop in C++ takes a fifth of the time that Python would to ask.
    """
    try:
        guards = torch._C._dynamo.guards.TensorGuards
        return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except (AttributeError, TypeError) as error:
        warnings.warn(
            f"ds_xpu cannot keep launch plans with torch {torch.__version__} ({error}), so steps "
            "over many tensors take more host time.",
            stacklevel=1,
        )
        return lambda *_: False
