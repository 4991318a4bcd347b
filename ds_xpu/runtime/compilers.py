"""The two ways from SYCL source to SPIR-V."""

import os
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ds_xpu.runtime.errors import KernelError
from ds_xpu.runtime.install import active_runtime
from ds_xpu.runtime.launcher import launcher_file
from ds_xpu.runtime.processes import run_tool

# icpx turns fast maths on by default, which would lose NaN and infinity.
ICPX_FLAGS = ("-fsycl", "-O2", "-fno-fast-math")
_ICPX_SPIRV_FLAGS = ("-fsycl-device-only", "-fsycl-device-obj=spirv")
_BUILT_IN_FLAGS = ("-fsycl-device-code-split=off",)
_CHILD = Path(__file__).with_name("compile_child.py")
# The compiler needs some device, and a login node has none that a job's selector allows.
_NOT_FOR_THE_CHILD = ("ONEAPI_DEVICE_SELECTOR", "PYTHONPATH")


@dataclass(frozen=True)
class BuiltInCompiler:
    name: str

    def compile(self, source: Path, flags: Sequence[str], output: Path) -> None:
        variables = {k: v for k, v in os.environ.items() if k not in _NOT_FOR_THE_CHILD}
        launcher = launcher_file()
        child = [sys.executable, "-S", str(_CHILD), launcher.path]
        run_tool(
            self.name,
            [*child, source, output, *flags, f"-I{source.parent}", *_BUILT_IN_FLAGS],
            env=active_runtime().cpu_device_variables() | variables,
            pass_fds=[launcher.descriptor],
            cwd=source.parent,  # it looks for headers in the working folder first
        )


@dataclass(frozen=True)
class Icpx:
    name: str

    def compile(self, source: Path, flags: Sequence[str], output: Path) -> None:
        options = [*_ICPX_SPIRV_FLAGS, *ICPX_FLAGS, *flags]
        run_tool(self.name, [self.name, *options, source, "-o", output])


def find_compiler() -> BuiltInCompiler | Icpx:
    runtime = active_runtime()
    if runtime.has_compiler:
        return BuiltInCompiler(f"the compiler in SYCL runtime {runtime.version}")
    if icpx := shutil.which("icpx"):
        return Icpx(icpx)
    raise KernelError(
        f"SYCL runtime {runtime.version} has no built-in compiler and icpx is not on PATH. "
        "Upgrade to torch 2.13 or later, or install icpx (conda-forge's dpcpp_impl_linux-64)"
    )


def compiler_inputs() -> list[str]:
    """What decides a program's SPIR-V, apart from the program. It is known without a compiler."""
    runtime = active_runtime()
    flags = _BUILT_IN_FLAGS if runtime.has_compiler else (*_ICPX_SPIRV_FLAGS, *ICPX_FLAGS)
    return [runtime.identity, *flags]


def icpx_release() -> str | None:
    """That of the icpx that would compile, if there is one."""
    with suppress(KernelError):
        if isinstance(compiler := find_compiler(), Icpx):
            return _release(compiler.name)
    return None


@cache
def _release(program: str) -> str:
    return run_tool(program, [program, "--version"]).partition("\n")[0]
