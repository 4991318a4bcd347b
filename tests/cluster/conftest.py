import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster import services
from tests.cluster.nodes import two_nodes
from tests.rigs.tools import TOOLS, require_path

JOBS = Path(__file__).parent / "jobs"
LAUNCH_VARIABLES = ("ZE_", "ONEAPI_", "CCL_", "FI_", "SLURM_", "DS_XPU_HOST", "DS_XPU_BACKEND")


@pytest.fixture
def environ(monkeypatch):
    """A private copy of the environment, without what a site may have set."""
    own = {name: text for name, text in os.environ.items() if not name.startswith(LAUNCH_VARIABLES)}
    monkeypatch.setattr(os, "environ", own)
    return own


def build_with_oneccl(source, library_name, folder):
    prefix = require_path(TOOLS / "oneccl-2022", ".ci/install-oneccl.sh")
    # That loader has only its versioned name, as on a machine without libze-dev.
    needed = [
        require_path(TOOLS / name / "lib", ".ci/install-report.sh")
        for name in ("sycl-2026.0", "level-zero")
    ]
    program = folder / Path(source).stem
    search = ":".join(map(str, [prefix / "lib", *needed]))
    # The C API's symbols are weak, so the linker would drop the library as unneeded.
    library = [f"-I{prefix}/include", "-Wl,--no-as-needed", f"{prefix}/lib/{library_name}"]
    library.append(f"-Wl,--disable-new-dtags,-rpath,{search}")  # so that dlopen looks there too
    subprocess.run(["g++", JOBS / source, *library, "-o", program], check=True)
    return program


@pytest.fixture(scope="session")
def oneccl(tmp_path_factory):
    """The all-reduce program, and the folder that makes oneCCL's wheels look installed."""
    program = build_with_oneccl("all_reduce.cpp", "libccl.so.1", tmp_path_factory.mktemp("oneccl"))
    return program, TOOLS / "oneccl-2022/lib/python{}.{}/site-packages".format(*sys.version_info)


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with two_nodes(tmp_path_factory.mktemp("nodes")) as started:
        yield started


@pytest.fixture(scope="module")
def ssh(nodes, tmp_path_factory):
    return services.start_ssh(nodes, tmp_path_factory.mktemp("ssh"))


@pytest.fixture(scope="module")
def slurm(nodes, tmp_path_factory):
    return services.start_slurm(nodes, tmp_path_factory.mktemp("slurm"))
