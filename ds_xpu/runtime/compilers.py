"""The two ways from SYCL source to SPIR-V."""

import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ds_xpu.runtime.errors import KernelError
from ds_xpu.runtime.install import find_runtime
from ds_xpu.runtime.launcher import launcher_path
from ds_xpu.runtime.processes import run_tool

# icpx turns fast maths on by default, which would lose NaN and infinity.
ICPX_FLAGS = ("-fsycl", "-O2", "-fno-fast-math")


@dataclass(frozen=True)
class BuiltInCompiler:
    name: str

    def compile(self, source: Path, flags: Sequence[str], output: Path) -> None:
        # The compiler needs some device, and a login node has none that a job's selector allows.
        environment = {k: v for k, v in os.environ.items() if k != "ONEAPI_DEVICE_SELECTOR"}
        child = [sys.executable, "-m", "ds_xpu.runtime.compile_child", str(launcher_path())]
        options = [*flags, f"-I{source.parent}", "-fsycl-device-code-split=off"]
        run_tool(self.name, [*child, source, output, *options], environment)


@dataclass(frozen=True)
class Icpx:
    name: str

    def compile(self, source: Path, flags: Sequence[str], output: Path) -> None:
        device_only = ["-fsycl-device-only", "-fsycl-device-obj=spirv"]
        options = [*ICPX_FLAGS, *flags]
        run_tool(self.name, [self.name, *device_only, *options, source, "-o", output])


def find_compiler() -> BuiltInCompiler | Icpx:
    runtime = find_runtime()
    if runtime.has_compiler:
        return BuiltInCompiler(f"the compiler in SYCL runtime {runtime.version}")
    if icpx := shutil.which("icpx"):
        return Icpx(icpx)
    raise KernelError(
        f"SYCL runtime {runtime.version} has no built-in compiler and icpx is not on PATH. "
        "Upgrade to torch 2.13 or later, or install icpx (conda-forge's dpcpp_impl_linux-64)"
    )
