"""The kernel if there is one; else, never silently, the same arithmetic in torch ops."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

import torch

from ds_xpu import notices, settings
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
        notices.warn_once(
            f"slower torch ops are in use in place of the SYCL kernels, because {error}. "
            "Run ds_xpu_report for more; DS_XPU_REQUIRE_KERNELS=1 makes this an error."
        )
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
