from contextlib import nullcontext

import pytest

from ds_xpu.runtime import kernels
from ds_xpu.runtime.errors import KernelUnavailable
from tests.rigs.ops import launching, poison_outputs


@pytest.fixture
def without_kernels(monkeypatch):
    def refuse(key, make):
        raise KernelUnavailable("the test took them away")

    monkeypatch.setattr(kernels, "_once", refuse)
    monkeypatch.setenv("DS_XPU_REQUIRE_KERNELS", "0")


@pytest.fixture(params=["kernel", "fallback"])
def running(request, monkeypatch):
    """Runs a test twice. `with running(prefix)` proves, the first time, that the kernel ran."""
    if request.param == "fallback":
        request.getfixturevalue("without_kernels")
        yield nullcontext
    else:
        poison_outputs(monkeypatch)
        yield launching
