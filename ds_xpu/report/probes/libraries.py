"""Load Level Zero after SYCL, as torch does, and ask the loader and drivers for their releases."""

import ctypes
import re
from collections.abc import Iterator
from contextlib import suppress
from ctypes import Structure, byref, c_char, c_int, c_size_t, c_uint32, c_void_p

from ds_xpu.commands.child import Facts
from ds_xpu.report.probes import loaded_library

_GPU_ONLY = 1
_MOST_HANDLES = 16
_MISSING_VERSION = re.compile(r"version `((?:GLIBCXX|CXXABI)_[\d.]+)' not found")


class _Component(Structure):  # zel_component_version_t, of ze_loader.h
    _fields_ = (("name", c_char * 64), ("api", c_uint32), ("version", c_int * 3))


def run(sycl: str | None) -> Iterator[Facts]:
    yield {"step": "loading Level Zero beside SYCL"}
    # Only one libstdc++ is ever loaded, and SYCL's search path finds conda's first.
    with suppress(OSError):
        ctypes.CDLL(sycl)
    loaded = {}
    for name in ("libze_loader.so.1", "libze_intel_gpu.so.1"):
        try:
            loaded[name] = ctypes.CDLL(name)
        except OSError as error:
            if missing := _MISSING_VERSION.search(str(error)):
                # A failed load takes back what it brought in.
                ctypes.CDLL("libstdc++.so.6")
                yield {"too_old_for": name, "needs": missing[1]}
                break
    if path := loaded_library("libstdc++.so"):
        yield {"libstdcxx": path}

    loader = loaded.get("libze_loader.so.1")
    yield {"step": "asking Level Zero for its versions"}
    if loader and loader.zeInit(_GPU_ONLY) == 0:
        yield {"driver_apis": list(_driver_apis(loader))}
        components, count = (_Component * _MOST_HANDLES)(), c_size_t(_MOST_HANDLES)
        loader.zelLoaderGetVersions(byref(count), components)
        for each in components:
            if each.name == b"loader":
                yield {"loader_api": _split(each.api), "loader_version": list(each.version)}


def _driver_apis(loader: ctypes.CDLL) -> Iterator[list[int]]:
    drivers, count = (c_void_p * _MOST_HANDLES)(), c_uint32()
    loader.zeDriverGet(byref(count), None)
    count.value = min(count.value, _MOST_HANDLES)
    loader.zeDriverGet(byref(count), drivers)
    for driver in drivers[: count.value]:
        api = c_uint32()
        if loader.zeDriverGetApiVersion(c_void_p(driver), byref(api)) == 0:
            yield _split(api.value)


def _split(api: int) -> list[int]:
    return [api >> 16, api & 0xFFFF]
