"""Makes the ops visible to torch: to its compiler, its tracers, fake tensors and the profiler."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
T = TypeVar("T")

# Library.define costs 2 microseconds a call, where torch.library.custom_op costs 9.
_LIBRARY = torch.library.Library("ds_xpu", "DEF")


def define(schema: str, real: Callable[P, T], fake: Callable[..., Any]) -> Callable[P, T]:
    """Registers `torch.ops.ds_xpu.NAME`. A traced graph calls `real` with no check before it."""
    # Kernels pair elements by their place in memory, so a compiler must not lay inputs out anew.
    name = _LIBRARY.define(schema, tags=(torch.Tag.needs_fixed_stride_order,))
    _LIBRARY.impl(name, never_compiled(real), "CompositeExplicitAutograd")
    # No op has a derivative, so no result requires a gradient.
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"ds_xpu::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.ds_xpu, name).default


def never_compiled(function: Callable[P, T]) -> Callable[P, T]:
    """`torch.compiler.disable`, without the seconds that it takes to import the compiler."""
    disabled: list[Callable[P, T]] = []

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if "torch._dynamo" not in sys.modules:
            return function(*args, **kwargs)
        if not disabled:
            disabled.append(torch.compiler.disable(function))
        return disabled[0](*args, **kwargs)

    return call


def off_dispatcher(function: Callable[P, T]) -> Callable[P, T]:
    """For ops on long lists, which the dispatcher would take longer to pass than to launch."""
    label = f"ds_xpu::{function.__name__}"

    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if not torch.autograd._profiler_enabled():
            return function(*args, **kwargs)
        with torch.profiler.record_function(label):
            return function(*args, **kwargs)

    return never_compiled(call)


def is_traced(tensor: Tensor) -> bool:
    """Whether a tracer or a fake tensor would miss a launch that left the dispatcher out."""
    if type(tensor) in (Tensor, torch.nn.Parameter):
        return torch.overrides.has_torch_function([tensor])
    return isinstance(tensor, Tensor)
