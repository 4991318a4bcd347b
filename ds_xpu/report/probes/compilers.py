"""Ask the compilers that would build kernels for their versions."""

import subprocess
from collections.abc import Iterator

from ds_xpu.commands.child import Facts
from ds_xpu.op_builder.catalog import builder_class
from ds_xpu.runtime.compilers import Icpx, find_compiler
from ds_xpu.runtime.errors import KernelError
from ds_xpu.runtime.launcher import host_compiler


def run() -> Iterator[Facts]:
    yield {"step": "running the C++ compiler"}
    try:
        yield {"cxx": _version(host_compiler())}
    except KernelError as error:
        yield {"cxx_error": str(error)}
    else:
        yield {"libaio": builder_class("AsyncIOBuilder")().is_compatible()}

    yield {"step": "running the SYCL compiler"}
    try:
        compiler = find_compiler()
        yield {"icpx": _version([compiler.name])} if isinstance(compiler, Icpx) else {}
        yield {"sycl": compiler.name}
    except KernelError as error:
        yield {"sycl_error": str(error)}


def _version(command: list[str]) -> str:
    child = subprocess.run(
        [*command, "--version"], capture_output=True, text=True, errors="replace"
    )
    if child.returncode:
        raise KernelError(f"{command[0]} does not run: {child.stderr.strip()[-300:]}")
    return child.stdout.partition("\n")[0]
