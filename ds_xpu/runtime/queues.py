"""The queue that owns a tensor, and what a launch plan needs to know of its device."""

from collections.abc import Callable
from ctypes import byref, c_char_p, c_int64, c_void_p
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch

from ds_xpu.runtime import spirv
from ds_xpu.runtime.declarations import declared
from ds_xpu.runtime.errors import KernelError
from ds_xpu.runtime.install import active_runtime
from ds_xpu.runtime.launcher import launcher
from ds_xpu.runtime.programs import Program, build
from ds_xpu.runtime.signals import handlers_kept

_CPP = declared("team.hpp")

GPU_BUILD_OPTIONS = (
    # Without this, Arc wraps offsets at 4 GB and reports nothing.
    "-cl-intel-greater-than-4GB-buffer-required",
    # As torch's kernels are built. One ulp in a quantizer's scale changes codes.
    "-cl-fp32-correctly-rounded-divide-sqrt",
)


class Geometry(NamedTuple):
    cpu_layout: bool  # one item in a work-group: see kernel.hpp
    compute_units: int
    max_items: int

    @property
    def items(self) -> int:
        """Work-items in a work-group."""
        return 1 if self.cpu_layout else min(self.max_items, _CPP.MAX_ITEMS)


class Queue(Protocol):
    geometry: Geometry
    gpu: str | None  # the model and driver, if kernels are to be checked on first use

    def load(self, program: Program, name: str) -> Any: ...

    def launch(self, kernel: Any, arguments: bytes, work_groups: int, items: int) -> None: ...


class SyclQueue:
    """A device's queue. `address` is asked at every launch, as the current stream changes."""

    def __init__(self, address: Callable[[], int], on_host: bool) -> None:
        self._address = address
        # On a GPU the stream orders later work. torch's CPU ops know no stream.
        self._wait = on_host
        compute_units, max_items, gpu = c_int64(), c_int64(), c_char_p()
        launcher().describe_device(address(), byref(compute_units), byref(max_items), byref(gpu))
        self.gpu = gpu.value.decode(errors="replace") if gpu.value else None
        self.geometry = Geometry(on_host, compute_units.value, max_items.value)

    def load(self, program: Program, name: str) -> c_void_p:
        module = spirv.only_kernel(build(program), name)
        symbol, kernel = f"{spirv.SYMBOL_PREFIX}{name}".encode(), c_void_p()
        queue, options = self._address(), " ".join(GPU_BUILD_OPTIONS if self.gpu else ()).encode()
        with handlers_kept():
            launcher().load_kernel(queue, module, len(module), options, symbol, byref(kernel))
        return kernel

    def launch(self, kernel: c_void_p, arguments: bytes, work_groups: int, items: int) -> None:
        launcher().launch_kernel(
            self._address(), kernel, arguments, len(arguments), work_groups, items, self._wait
        )


@cache
def host_queue() -> int:
    """An in-order queue on Intel's OpenCL CPU device, which takes torch's pointers as they are."""
    queue = c_void_p()
    with active_runtime().cpu_device_visible():
        library = launcher()
        try:
            with handlers_kept():
                library.open_host_queue(byref(queue))
        except KernelError as error:
            raise KernelError(
                "SYCL sees no CPU device. It needs ds_xpu's `host` extra, and neither "
                f"ONEAPI_DEVICE_SELECTOR nor OCL_ICD_FILENAMES may hide it ({error})"
            ) from error
    return queue.value or 0


def _open_xpu(device: torch.device) -> Queue:
    return SyclQueue(lambda: torch.xpu.current_stream(device).sycl_queue, on_host=False)


OPENERS: dict[str, Callable[[torch.device], Queue]] = {
    "cpu": lambda device: SyclQueue(host_queue, on_host=True),
    "xpu": _open_xpu,
}
