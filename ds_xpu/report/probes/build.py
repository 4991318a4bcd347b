"""Compile programs into the kernel cache."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from ds_xpu.commands.child import Facts
from ds_xpu.runtime import cache, spirv
from ds_xpu.runtime.launcher import launcher_file
from ds_xpu.runtime.programs import PROGRAMS, build

_MOST_COMPILERS = 4  # login nodes are shared


def run(names: list[str]) -> Iterator[Facts]:
    programs = [program for program in PROGRAMS if program.name in names]
    built = []
    yield {"step": "building the launcher"}
    launcher_file()
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_COMPILERS)) as pool:
        modules = pool.map(build, programs)
        for program in programs:
            yield {"step": f"building {program.name}"}
            kernels = spirv.entry_points(next(modules))
            built.append({"program": program.name, "kernels": len(kernels)})
            yield {"built": built}
    yield {"refusal": cache.refusal()}
