"""Keeps the machine code that Intel's OpenCL CPU driver builds, as its GPU driver does by itself.

Every rank of every launch would otherwise compile the same kernels, for most of its run.
"""

import re
import sys
from functools import cache
from pathlib import Path

from tests.rigs.tools import TOOLS, digest, shared_library

OFF = {"OPENCL_LAYERS": ""}


@cache
def environment():
    source = Path(__file__).with_name("cache.cpp")
    include = Path(sys.prefix, "include")
    if not (include / "CL/cl_layer.h").exists():  # no SYCL runtime, as on Arm
        return {}
    library = shared_library("cpu_builds", [f"-isystem{include}", source], source.read_text())
    # Machine code suits only the processor that it was built for.
    processor = sorted(set(re.findall("^flags.*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)))
    folder = TOOLS / "cpu_builds" / digest(processor)
    folder.mkdir(exist_ok=True)
    return {"OPENCL_LAYERS": str(library), "TEST_CPU_BUILDS": str(folder)}
