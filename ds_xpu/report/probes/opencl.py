"""Count OpenCL devices. oneDNN reaches a GPU through OpenCL, and host devices are its CPU."""

import ctypes
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from ctypes import byref, c_uint32, c_uint64, c_void_p

from ds_xpu.commands.child import Facts
from ds_xpu.runtime.errors import KernelError
from ds_xpu.runtime.install import find_runtime

_CPU, _GPU = 2, 4
_MOST_PLATFORMS = 32


def run(host_mode: bool) -> Iterator[Facts]:
    yield {"step": "listing OpenCL devices"}
    with ExitStack() as stack:
        library = "libOpenCL.so.1"
        with suppress(KernelError):
            runtime = find_runtime()
            # Loaders differ in where they look for drivers, so ask the one that torch will.
            if runtime.library.with_name(library).exists():
                library = str(runtime.library.with_name(library))
                # It has no search path of its own, and counts on what this one brings in.
                ctypes.CDLL(str(runtime.library.with_name("libur_loader.so.0")))
            if host_mode:
                stack.enter_context(runtime.cpu_device_visible())
        yield {"devices": _count(ctypes.CDLL(library), _CPU if host_mode else _GPU)}


def _count(opencl: ctypes.CDLL, device_type: int) -> int:
    platforms, platform_count = (c_void_p * _MOST_PLATFORMS)(), c_uint32()
    opencl.clGetPlatformIDs(len(platforms), platforms, byref(platform_count))
    total = 0
    for platform in platforms[: platform_count.value]:
        count = c_uint32()
        opencl.clGetDeviceIDs(c_void_p(platform), c_uint64(device_type), 0, None, byref(count))
        total += count.value
    return total
