"""Load the SYCL runtime and its adapters as torch would, to get the dynamic linker's complaint."""

import ctypes
from collections.abc import Iterator
from ctypes import byref, c_size_t, c_uint32, c_void_p
from pathlib import Path

from ds_xpu.commands.child import Facts
from ds_xpu.report.probes.level_zero import lists_a_driver_twice
from ds_xpu.runtime.install import by_soname

# From ur_api.h.
_ADAPTER_INFO_BACKEND = 0
_BACKENDS = {1: "level_zero", 2: "opencl"}
_MOST_ADAPTERS = 16


def run(library: str) -> Iterator[Facts]:
    folder = Path(library).parent
    yield {"step": f"loading {Path(library).name}"}
    ctypes.CDLL(library)
    yield {"loaded": True, "step": "loading SYCL's adapters"}

    errors = []
    for adapter in by_soname(folder, "libur_adapter_*"):
        try:
            ctypes.CDLL(str(adapter))
        except OSError as error:
            errors.append(str(error))
    yield {"adapter_errors": errors, "step": "starting SYCL's adapters"}
    loader = by_soname(folder, "libur_loader")[-1]
    backends = _start_adapters(ctypes.CDLL(str(loader)))
    # An old Level Zero loader starts afresh for each adapter, and frees what earlier ones hold.
    # Whether they then crash depends on the heap, but it always lists its drivers again.
    restarted = "level_zero" in backends and lists_a_driver_twice()
    yield {"backends": backends, "loader_restarted": restarted}


def _start_adapters(loader: ctypes.CDLL) -> list[str]:
    """An adapter can load and still not start, since it opens the Level Zero loader only now."""
    adapters, count = (c_void_p * _MOST_ADAPTERS)(), c_uint32()
    loader.urLoaderInit(0, None)
    loader.urAdapterGet(0, None, byref(count))
    if count.value:
        loader.urAdapterGet(min(count.value, len(adapters)), adapters, None)
    backends = set()
    for adapter in adapters[: count.value]:
        backend = c_uint32()
        size = c_size_t(ctypes.sizeof(backend))
        loader.urAdapterGetInfo(
            c_void_p(adapter), _ADAPTER_INFO_BACKEND, size, byref(backend), None
        )
        backends.add(backend.value)
    return [name for number, name in _BACKENDS.items() if number in backends]
