"""The golden vectors again, on each generation of the runtime and its own compiler."""

import os
import subprocess
import sys

import pytest

from ds_xpu.runtime import compilers
from ds_xpu.runtime.errors import KernelError
from ds_xpu.runtime.install import Runtime, find_runtime
from tests.rigs.launch import environment
from tests.rigs.tools import REPO, TOOLS, require_path

INSTALLER = ".ci/install-kernels.sh"
WHICH = "from ds_xpu.runtime.compilers import find_compiler; print(find_compiler().name)"


@pytest.mark.parametrize(
    ("generation", "compiler"), [("2025.3", "bin/icpx"), ("2026.0", "SYCL runtime 2026.0")]
)
def test_kernels_match_cuda(generation, compiler, tmp_path):
    prefix = TOOLS / f"sycl-{generation}"
    require_path(prefix / "lib" / "libintelocl.so", INSTALLER)
    icpx = require_path(TOOLS / "icpx" / "bin" / "icpx", INSTALLER)
    variables = environment("simulated") | {"DS_XPU_CACHE": str(tmp_path)}
    (site_packages,) = prefix.glob("lib/python*/site-packages")
    variables["PYTHONPATH"] += f"{os.pathsep}{site_packages}"
    variables["PATH"] += f"{os.pathsep}{icpx.parent}"

    def python(*arguments):
        command = [sys.executable, *arguments]
        return subprocess.run(command, env=variables, cwd=REPO, capture_output=True, text=True)

    assert compiler in python("-c", WHICH).stdout
    golden = python("-m", "pytest", "tests/ops", "-q", "-k", "matches_cuda and not fallback")
    assert golden.returncode == 0, golden.stdout[-4000:] + golden.stderr[-2000:]
    assert len(list(tmp_path.glob("*-gpu.spv"))) == len(list(REPO.glob("csrc/kernels/*.cpp")))


def test_an_old_runtime_without_icpx_says_what_to_install(monkeypatch, tmp_path):
    old = Runtime(tmp_path, "2025.3.2", tmp_path / "lib" / "libsycl.so.8")
    monkeypatch.setattr(compilers, "find_runtime", lambda: old)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(KernelError, match=r"2025.3.2 has no built-in compiler.*install icpx"):
        compilers.find_compiler()


def test_the_users_icd_list_is_kept_and_ours_does_not_leak(monkeypatch):
    monkeypatch.setenv("OCL_ICD_FILENAMES", "mine.so")
    with find_runtime().cpu_device_visible():
        assert os.environ["OCL_ICD_FILENAMES"] == "mine.so"
    monkeypatch.delenv("OCL_ICD_FILENAMES")
    with find_runtime().cpu_device_visible():
        assert os.environ["OCL_ICD_FILENAMES"].endswith("libintelocl.so")
    assert "OCL_ICD_FILENAMES" not in os.environ
