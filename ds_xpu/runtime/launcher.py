"""Builds csrc/launcher.cpp for the installed runtime, and binds it."""

import ctypes
import os
import platform
import shlex
import shutil
from ctypes import POINTER, c_bool, c_char_p, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from ds_xpu.csrc import SOURCES
from ds_xpu.runtime.cache import fetch
from ds_xpu.runtime.errors import KernelError
from ds_xpu.runtime.install import Runtime, find_runtime
from ds_xpu.runtime.processes import run_tool

_SOURCE = SOURCES / "launcher.cpp"
_SIGNATURES: dict[str, list[Any]] = {
    "open_host_queue": [POINTER(c_void_p)],
    "describe_device": [c_void_p, POINTER(c_int64), POINTER(c_int64)],
    "load_kernel": [c_void_p, c_char_p, c_int64, c_char_p, POINTER(c_void_p)],
    "launch_kernel": [c_void_p, c_void_p, c_char_p, c_int64, c_int64, c_int64, c_bool],
    "compile_source": [c_char_p, POINTER(c_char_p), c_int64, c_char_p],
}


def host_compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX", "")) or ["g++"]
    if not shutil.which(command[0]):
        raise KernelError(f"{command[0]} is not on PATH. Install g++, or name a compiler in CXX")
    return command


@cache
def launcher_path() -> Path:
    runtime = find_runtime()
    flags = _flags(runtime)

    def build(output: Path) -> None:
        compiler = host_compiler()
        run_tool(compiler[0], [*compiler, _SOURCE, *flags, "-o", output])

    # Nodes with different system libraries may share a home folder.
    system = [platform.machine(), os.confstr("CS_GNU_LIBC_VERSION") or ""]
    inputs = [_SOURCE.read_text(), runtime.version, *flags, *system]
    return fetch("launcher.so", inputs, build).path


def _flags(runtime: Runtime) -> list[str]:
    return [
        *("-std=c++17", "-O1", "-w", "-shared", "-fPIC"),
        *(["-DDS_XPU_RUNTIME_COMPILER"] if runtime.has_compiler else []),
        f"-I{runtime.prefix / 'include'}",
        f"-I{runtime.prefix / 'include' / 'sycl'}",
        str(runtime.library),
        *("-Xlinker", f"-rpath={runtime.library.parent}"),
    ]


def bind(path: Path) -> ctypes.CDLL:
    """The library at `path`, with entries that raise KernelError when they fail."""
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise KernelError(f"the SYCL runtime did not load: {error}") from error
    for name, argument_types in _SIGNATURES.items():
        if entry := getattr(library, name, None):
            entry.argtypes, entry.restype, entry.errcheck = argument_types, c_char_p, _raise_message
    return library


def _raise_message(message: bytes | None, *_call: object) -> None:
    if message is not None:
        raise KernelError(message.decode(errors="replace"))


@cache
def launcher() -> ctypes.CDLL:
    return bind(launcher_path())
