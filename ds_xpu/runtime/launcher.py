"""Builds csrc/launcher.cpp for the installed runtime, and binds it."""

import ctypes
import os
import platform
import shlex
import shutil
from ctypes import POINTER, c_bool, c_char_p, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ds_xpu.csrc import SOURCES
from ds_xpu.runtime.cache import fetch
from ds_xpu.runtime.errors import KernelError
from ds_xpu.runtime.install import Runtime, active_runtime
from ds_xpu.runtime.processes import run_tool
from ds_xpu.runtime.signals import handlers_kept

_SOURCE = SOURCES / "launcher.cpp"
_CLOSE_ON_EXEC = 1
_SIGNATURES: dict[str, list[Any]] = {
    "open_host_queue": [POINTER(c_void_p)],
    "describe_device": [c_void_p, POINTER(c_int64), POINTER(c_int64), POINTER(c_char_p)],
    "load_kernel": [c_void_p, c_char_p, c_int64, c_char_p, c_char_p, POINTER(c_void_p)],
    "launch_kernel": [c_void_p, c_void_p, c_char_p, c_int64, c_int64, c_int64, c_bool],
    "pin_host_memory": [c_void_p, c_void_p, c_int64],
    "copy_bytes": [c_void_p, c_void_p, c_void_p, c_int64],
}


def host_compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX", "")) or ["g++"]
    if not shutil.which(command[0]):
        raise KernelError(f"{command[0]} is not on PATH. Install g++, or name a compiler in CXX")
    return command


class MemoryFile(NamedTuple):
    descriptor: int

    @property
    def path(self) -> str:
        return f"/proc/self/fd/{self.descriptor}"


@cache
def launcher_file() -> MemoryFile:
    """The library, in memory: nobody can swap or delete it there, and no `noexec` mount bars it."""
    content = _build(active_runtime())
    # Through libc, as conda's builds of Python lack os.memfd_create.
    libc = ctypes.CDLL(None, use_errno=True)
    descriptor = libc.memfd_create(b"ds_xpu-launcher", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise KernelError(f"the launcher cannot be loaded: {os.strerror(ctypes.get_errno())}")
    with open(descriptor, "wb", closefd=False) as file:
        file.write(content)
    return MemoryFile(descriptor)


def _build(runtime: Runtime) -> bytes:
    flags = _flags(runtime)

    def build(output: Path) -> None:
        if not (runtime.prefix / "include" / "sycl").is_dir():
            raise KernelError(f"{runtime.library} has no headers in {runtime.prefix / 'include'}")
        compiler = host_compiler()
        last_resort = f"-idirafter{SOURCES / 'no_opencl'}"
        run_tool(compiler[0], [*compiler, _SOURCE, *flags, last_resort, "-o", output])

    # Nodes with different system libraries may share a home folder.
    system = [platform.machine(), os.confstr("CS_GNU_LIBC_VERSION") or ""]
    return fetch("launcher.so", [_SOURCE.read_text(), runtime.identity, *flags, *system], build)


def _flags(runtime: Runtime) -> list[str]:
    return [
        *("-std=c++17", "-O1", "-w", "-shared", "-fPIC"),
        *(["-DDS_XPU_RUNTIME_COMPILER"] if runtime.has_compiler else []),
        f"-I{runtime.prefix / 'include'}",
        f"-I{runtime.prefix / 'include' / 'sycl'}",
        str(runtime.library),
        *("-Xlinker", f"-rpath={runtime.library.parent}"),
    ]


@cache
def launcher() -> ctypes.CDLL:
    """The library, with entries that raise KernelError when they fail."""
    path = launcher_file().path
    try:
        with handlers_kept():
            library = ctypes.CDLL(path)
    except OSError as error:
        raise KernelError(f"the SYCL runtime did not load: {error}") from error
    for name, argument_types in _SIGNATURES.items():
        entry = getattr(library, name)
        entry.argtypes, entry.restype, entry.errcheck = argument_types, c_char_p, _raise_message
    return library


def _raise_message(message: bytes | None, *_call: object) -> None:
    if message is not None:
        raise KernelError(message.decode(errors="replace"))
