"""Describe the CPU. py-cpuinfo runs machine code and other programs, and takes a second."""

import os
from collections.abc import Iterator

from ds_xpu.commands.child import Facts


def run() -> Iterator[Facts]:
    # The kernel trims this to the job's CPU set, which may be wider than one process's binding.
    os.sched_setaffinity(0, range(os.sysconf("SC_NPROCESSORS_CONF")))
    yield {"cpu_set": sorted(os.sched_getaffinity(0)), "step": "identifying the CPU"}
    import cpuinfo

    info = cpuinfo.get_cpu_info()
    yield {"name": info.get("brand_raw") or info["arch"], "flags": info.get("flags", [])}
