"""Whether Triton can compile for XPUs here. Importing it would take seconds, so this does not.

On first use, Intel's Triton builds a C++ module against Python and Level Zero.
"""

import os
import shutil
import subprocess
import sysconfig
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement

_XPU_DISTRIBUTIONS = ("triton-xpu", "pytorch-triton-xpu")
_INDEX = "https://download.pytorch.org/whl/xpu"
_COMPILERS = ("icpx", "clang++", "g++")  # in Triton's order


class Lack(NamedTuple):
    problem: str
    commands: list[str]


def first_lack() -> Lack | None:
    spec = find_spec("triton")
    folders = spec.submodule_search_locations if spec else None
    backend = Path(folders[0], "backends/intel") if folders else None
    if backend is None or not backend.is_dir():
        problem = (
            "The installed Triton has no XPU backend" if backend else "Triton is not installed"
        )
        return Lack(problem, _reinstall())
    # Both own the same files. Liger-Kernel, for one, pulls CUDA's in.
    if _is_installed("triton") and any(map(_is_installed, _XPU_DISTRIBUTIONS)):
        return Lack("CUDA's Triton is installed over torch's XPU Triton", _reinstall())
    return _build_lack(backend)


def _build_lack(backend: Path) -> Lack | None:
    found = map(shutil.which, (os.environ.get("CXX", ""), *_COMPILERS))
    if (compiler := next(filter(None, found), None)) is None:
        return Lack("Triton finds no C++ compiler", ["sudo apt install g++"])

    level_zero = os.environ.get("LEVEL_ZERO_V1_SDK_PATH") or os.environ.get("ZE_PATH", "/usr/local")
    folders = (sysconfig.get_path("include"), f"{level_zero}/include", backend / "include")
    command = [compiler, "-shared", "-o", os.devnull, *(f"-I{folder}" for folder in folders)]
    command += ["-x", "c++", "-", f"-L{backend}/lib"]

    def builds(source: str, *options: str) -> bool:
        done = subprocess.run([*command, *options], input=source.encode(), capture_output=True)
        return done.returncode == 0

    if not builds(""):
        return Lack(f"Triton's compiler, {compiler}, does not work", ["export CXX=g++"])
    for header, package in ("Python.h", "python3-dev"), ("level_zero/ze_api.h", "libze-dev"):
        if not builds(f"#include <{header}>", "-E"):
            return Lack(f"Triton's compiler finds no {header}", [f"sudo apt install {package}"])
    if not builds("", "-lze_loader"):
        return Lack("Triton's linker finds no libze_loader.so", ["sudo apt install libze-dev"])
    return None


def _reinstall() -> list[str]:
    requirements = (metadata.requires("torch") or []) if _is_installed("torch") else []
    pins = (f"{each.name}{each.specifier}" for each in map(Requirement, requirements))
    pin = next((each for each in pins if each.startswith(_XPU_DISTRIBUTIONS)), "triton-xpu")
    return [
        "pip uninstall triton",
        f"pip install --force-reinstall --no-deps --index-url {_INDEX} '{pin}'",
    ]


def _is_installed(distribution: str) -> bool:
    return any(True for _ in metadata.distributions(name=distribution))
