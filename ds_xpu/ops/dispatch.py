"""The kernel if there is one; else, never silently, the same arithmetic in torch ops."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import ParamSpec, TypeVar

import torch

from ds_xpu import settings
from ds_xpu.runtime import kernels
from ds_xpu.runtime.errors import KernelError, KernelUnavailable

P = ParamSpec("P")
T = TypeVar("T")

_use_kernels = ContextVar("use_kernels", default=True)


def run(kernel: Callable[P, T], fallback: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    try:
        if _use_kernels.get():
            return kernel(*args, **kwargs)
    except KernelUnavailable as error:
        if settings.flag("DS_XPU_REQUIRE_KERNELS"):
            raise KernelError(f"DS_XPU_REQUIRE_KERNELS is set, but {error}") from None
        _warn_once(str(error))
    with torch.no_grad():
        return fallback(*args, **kwargs)


@contextmanager
def torch_ops_only() -> Iterator[None]:
    """In this thread, ops take their fallbacks: the reference that kernels are held to."""
    token = _use_kernels.set(False)
    try:
        yield
    finally:
        _use_kernels.reset(token)


@kernels.checks_first_use
def _check_first_use(device: torch.device, stem: str, kernel: kernels.Kernel) -> None:
    from ds_xpu.ops import first_use  # late, as it calls the ops, which import this module

    first_use.check(device, stem, kernel)


@cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"ds_xpu is using slower torch ops in place of its SYCL kernels, because {reason}. "
        "Run ds_xpu_report for more; DS_XPU_REQUIRE_KERNELS=1 makes this an error.",
        stacklevel=2,
    )
