"""Compiles the simulated device, once for each version of its source and of torch."""

import sys
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

import pytest

from tests.rigs.tools import shared_library

SOURCES = Path(__file__).parent / "csrc"


@cache
def build_library():
    torch = distribution("torch")
    root = Path(torch.locate_file("torch"))
    if (root / "lib/libtorch_xpu.so").exists() or (root / "lib/libtorch_cuda.so").exists():
        pytest.skip(f"the simulated xpu device needs torch's CPU build, not {torch.version}")

    headers = root if (root / "include/ATen").exists() else sys.base_prefix  # as conda has them
    # Without NDEBUG, RecordFunction has another layout than in torch's own build.
    arguments = ["-DNDEBUG", f"-isystem{headers}/include", SOURCES / "library.cpp"]
    arguments += [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lc10", "-ltorch_cpu"]
    sources = [path.read_text() for path in sorted(SOURCES.iterdir())]
    return shared_library("simulated_xpu", arguments, [torch.version, sources])
