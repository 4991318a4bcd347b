"""The golden vectors again, on each generation of the runtime and its own compiler."""

import os
import subprocess
import sys

import pytest

from ds_xpu.runtime import cache, compilers, programs
from ds_xpu.runtime.errors import KernelError
from ds_xpu.runtime.install import Runtime, find_runtime
from tests.rigs.launch import environment
from tests.rigs.spirv import sub_group_sizes
from tests.rigs.tools import REPO, TOOLS, require_path

INSTALLER = ".ci/install-kernels.sh"
COUNTING_ICPX = """#!/bin/sh
[ "$1" != --version ] || exec /bin/echo {release}
for output; do :; done
echo >>"{calls}" && echo >"$output"
"""
WHICH = "from ds_xpu.runtime.compilers import find_compiler; print(find_compiler().name)"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("generation", "compiler"),
    [("2025.3", "bin/icpx"), ("2026.0", "SYCL runtime 2026.0"), ("2026.1", "SYCL runtime 2026.1")],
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
    built = {path.name.split("-")[1] for path in tmp_path.glob("*-gpu.spv")}
    assert built == {"adam", "lion", "lamb", "quantize", "dequantize", "quantized_reduction"}
    # A CPU with AVX-512 picks 16 unasked, and so gives the right results either way.
    for path in tmp_path.glob("*-gpu.spv"):
        module = path.read_bytes()[: -2 * cache._DIGEST_SIZE]
        assert sub_group_sizes(module) == {16}, path.name


def test_an_old_runtime_without_icpx_says_what_to_install(monkeypatch, tmp_path):
    old = Runtime(tmp_path, "2025.3.2", tmp_path / "lib" / "libsycl.so.8")
    monkeypatch.setattr(compilers, "active_runtime", lambda: old)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(KernelError, match=r"2025.3.2 has no built-in compiler.*install icpx"):
        compilers.find_compiler()


def test_other_flags_runtime_or_icpx_rebuild_and_no_icpx_does_not(monkeypatch, tmp_path):
    library, calls = tmp_path / "libsycl.so.8", tmp_path / "calls"
    library.touch()
    monkeypatch.setattr(compilers, "active_runtime", lambda: Runtime(tmp_path, "2025.3", library))
    monkeypatch.setattr(programs, "launcher_file", lambda: None)
    monkeypatch.setenv("DS_XPU_CACHE", str(tmp_path / "cache"))

    def use_icpx(release):
        icpx = tmp_path / release / "icpx"
        icpx.parent.mkdir()
        icpx.write_text(COUNTING_ICPX.format(release=release, calls=calls))
        icpx.chmod(0o755)
        monkeypatch.setenv("PATH", str(icpx.parent))

    def compilations():
        programs.build(programs.PROGRAMS[0])
        return len(calls.read_text())

    use_icpx("2025.2")
    assert [compilations(), compilations()] == [1, 1]
    monkeypatch.setattr(compilers, "ICPX_FLAGS", ("-fsycl", "-O3"))
    assert compilations() == 2
    use_icpx("2025.3")
    assert compilations() == 3
    library.write_text("another build")
    assert compilations() == 4
    monkeypatch.setenv("PATH", "")
    assert compilations() == 4


def test_the_users_icd_list_is_kept_and_ours_does_not_leak(monkeypatch):
    monkeypatch.setenv("OCL_ICD_FILENAMES", "mine.so")
    with find_runtime().cpu_device_visible():
        assert os.environ["OCL_ICD_FILENAMES"] == "mine.so"
    monkeypatch.delenv("OCL_ICD_FILENAMES")
    with find_runtime().cpu_device_visible():
        assert os.environ["OCL_ICD_FILENAMES"].endswith("libintelocl.so")
    assert "OCL_ICD_FILENAMES" not in os.environ
