import subprocess
import sys
from importlib import metadata
from unittest.mock import Mock

import pytest

from ds_xpu.report.checks import sycl
from ds_xpu.runtime.install import find_runtime
from tests.rigs.tools import TOOLS, require_path

BESIDE_A_SITES_RUNTIME = """
import ctypes, re, sys
ctypes.CDLL(sys.argv[1])  # as importing a torch built on site does
from ds_xpu.runtime.launcher import launcher
from ds_xpu.runtime.install import active_runtime
launcher()
print(active_runtime().library)
print(*set(re.findall(r"/.*/libsycl\\.so.*", open("/proc/self/maps").read())))
"""


@pytest.fixture
def future_toolkit(tmp_path, monkeypatch):
    folder = tmp_path / "2027.0" / "lib"
    folder.mkdir(parents=True)
    for ending in ("", ".9", ".10", ".10.0.0", ".10.0.0-gdb.py"):
        (folder / f"libsycl.so{ending}").touch()
    (folder / "libsycl-jit.so").touch()
    monkeypatch.setattr(metadata, "distribution", Mock(side_effect=metadata.PackageNotFoundError))
    monkeypatch.setenv("CMPLR_ROOT", str(folder.parent))
    return folder


def test_a_soname_of_two_digits_is_found_and_is_the_newer(future_toolkit):
    runtime = find_runtime()
    assert runtime.library == future_toolkit / "libsycl.so.10" and runtime.has_compiler


def test_the_report_sees_what_shadows_such_a_runtime(future_toolkit, tmp_path, monkeypatch):
    (tmp_path / "libsycl.so.10").write_text("another release")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    assert "another release's libsycl.so.10" in sycl.library_path(machine=None).summary


@pytest.mark.slow
def test_the_runtime_that_torch_has_loaded_is_used_and_no_other():
    library = require_path(TOOLS / "sycl-2025.3/lib/libsycl.so.8", ".ci/install-kernels.sh")
    command = [sys.executable, "-c", BESIDE_A_SITES_RUNTIME, library]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.stdout.splitlines() == [str(library.resolve())] * 2, finished.stderr
