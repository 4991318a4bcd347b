import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from ds_xpu import settings
from ds_xpu.runtime.programs import PROGRAMS, build
from tests.rigs import cpu_builds
from tests.rigs.launch import launch

SET_MEANWHILE = """
import signal
from ds_xpu.runtime.signals import handlers_kept
with handlers_kept():
    signal.signal(signal.SIGUSR1, lambda *_: exit(42))
signal.raise_signal(signal.SIGUSR1)
"""


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    build(next(program for program in PROGRAMS if program.name == "lion-cpu"))
    return shutil.copytree(settings.cache_dir(), tmp_path_factory.mktemp("job") / "cache")


@pytest.fixture(scope="module")
def run(cache):
    job = Path(__file__).parent / "jobs" / "surroundings.py"
    env = {"DS_XPU_CACHE": str(cache), **cpu_builds.OFF}  # the driver's compiler must run too
    return launch(job, ranks=1, launcher="python", env=env)


def test_every_signal_handler_survives_the_first_kernel(run):
    received = [signal.SIGUSR1.name, signal.SIGUSR2.name, signal.SIGTERM.name]
    assert run.scenario("signals") == [{"changed": [], "received": received, "launches": 1}]


def test_a_handler_that_is_set_while_a_kernel_loads_stays():
    assert subprocess.run([sys.executable, "-c", SET_MEANWHILE]).returncode == 42


def test_a_deleted_cache_is_rebuilt_and_the_working_folder_is_ignored(run, cache):
    assert run.scenario("cold build")[0] > 0
    assert len(list(cache.glob("*-lamb-cpu.spv"))) == 1
