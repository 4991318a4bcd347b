"""The kernel if there is one; else, never silently, the same arithmetic in torch ops."""

import warnings
from collections.abc import Callable
from functools import cache
from typing import ParamSpec, TypeVar

import torch

from ds_xpu import settings
from ds_xpu.runtime.errors import KernelError, KernelUnavailable

P = ParamSpec("P")
T = TypeVar("T")


def run(kernel: Callable[P, T], fallback: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    try:
        return kernel(*args, **kwargs)
    except KernelUnavailable as error:
        if settings.flag("DS_XPU_REQUIRE_KERNELS"):
            raise KernelError(f"DS_XPU_REQUIRE_KERNELS is set, but {error}") from None
        _warn_once(str(error))
    with torch.no_grad():
        return fallback(*args, **kwargs)


@cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"ds_xpu is using slower torch ops in place of its SYCL kernels, because {reason}. "
        "Run ds_xpu_report for more; DS_XPU_REQUIRE_KERNELS=1 makes this an error.",
        stacklevel=2,
    )
