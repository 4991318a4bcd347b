"""Compiles the simulated device, once for each version of its source and of torch."""

import hashlib
import subprocess
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import pytest
from filelock import FileLock

from tests.rigs.tools import TOOLS, require_program

SOURCES = Path(__file__).parent / "csrc"


@cache
def build_library():
    torch = distribution("torch")
    root = Path(torch.locate_file("torch"))
    if (root / "lib/libtorch_xpu.so").exists() or (root / "lib/libtorch_cuda.so").exists():
        pytest.skip(f"the simulated xpu device needs torch's CPU build, not {torch.version}")

    command = [require_program("g++", "g++"), "-std=c++20", "-O1", "-shared", "-fPIC"]
    command += [f"-isystem{root}/include", str(SOURCES / "library.cpp")]
    command += [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lc10", "-ltorch_cpu"]
    sources = [path.read_text() for path in sorted(SOURCES.iterdir())]
    key = hashlib.sha256(repr([torch.version, command, sources]).encode()).hexdigest()[:16]

    library = TOOLS / "simulated_xpu" / f"{key}.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            unfinished = library.with_suffix(".part")
            subprocess.run([*command, "-o", unfinished], check=True)
            unfinished.rename(library)
    return library
