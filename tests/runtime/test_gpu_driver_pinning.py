"""Intel's real GPU driver pins the memory of an offloaded job, in ranges, and lets it go."""

import os
from pathlib import Path

import pytest

from tests.rigs import gpu_driver
from tests.rigs.gpu_driver import trace
from tests.rigs.launch import environment, launch


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "v2"), [("Max", "0"), ("Arc A", "0"), ("Battlemage", "1")])
def test_memory_is_pinned_copied_without_a_wait_and_released(gpu, v2):
    paths = f"{environment('simulated')['PYTHONPATH']}{os.pathsep}{gpu_driver.pinned_runtime()}"
    variables = trace.VARIABLES | {"PYTHONPATH": paths, "SYCL_UR_USE_LEVEL_ZERO_V2": v2}
    with gpu_driver.driver(gpu) as rig:
        job = Path(__file__).parent / "jobs/pinning.py"
        run = launch(job, device="simulated", ranks=1, launcher="python", env=rig | variables)
    (found,) = run.results
    assert found["unpinned"] is None and found["after release"] == [None]
    assert None not in found["starts"] and len(found["starts"]) >= 4
    names = [name for _, name in found["copies"]]
    assert names.count("zeCommandListAppendMemoryCopy") == 2
    assert [name for name in names if "Synchronize" in name] == []
    quiet, (warning,) = found["warnings"]
    assert not quiet and "did not pin" in warning
