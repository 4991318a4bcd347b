"""Faults of the system's libraries, a container's filters, the cache and the patches."""

import subprocess

import pytest

from ds_xpu.commands.children import Outcome, Probe, run_probe
from tests.report.computer import TORCH, check_of, complaints, rows_of
from tests.rigs.level_zero import A770, MAX_1550

# What Docker's profile does without SYS_PTRACE: pidfd_getfd fails with EPERM, in this process only.
SECCOMP = """
import ctypes, struct
rules = [(0x20, 0, 0, 0), (0x15, 0, 1, 438), (0x06, 0, 0, 0x50001), (0x06, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
prctl = ctypes.CDLL(None).prctl
assert prctl(38, 1, 0, 0, 0) == 0
assert prctl(22, 2, struct.pack("HP", len(rules), ctypes.addressof(code)), 0, 0) == 0
"""


def test_condas_libstdcxx_is_older_than_the_loader_needs(computer):
    """The loader is linked against a libstdc++ of the future, so that any real one is too old."""
    computer.plug(A770)
    script = computer.write("future/versions", "GLIBCXX_3.4.99 { newer; };")
    folder, loader = script.parent, computer.write("system/libze_loader.so.1")
    build = ["gcc", "-shared", "-fPIC", "-xc", "-", "-xnone"]
    future = ["-Wl,-soname,libstdc++.so.6", f"-Wl,--version-script={script}", "-o", folder / "f.so"]
    subprocess.run([*build, *future], input=b"void newer() {}", check=True)
    source = b"void newer(); void zeInit() { newer(); }"
    subprocess.run([*build, folder / "f.so", "-o", loader], input=source, check=True)

    system = subprocess.check_output(["g++", "-print-file-name=libstdc++.so.6"], text=True).strip()
    computer.write("conda/conda-meta/history")
    with open(system, "rb") as library:
        computer.write("conda/lib/libstdc++.so.6").write_bytes(library.read())
    computer.set(LD_LIBRARY_PATH=f"{computer.root}/conda/lib:{loader.parent}")

    report = computer.report()
    assert complaints(report) == {"level-zero.libstdcxx": "fail"}
    assert "GLIBCXX_3.4.99" in report.first_failure.summary
    assert f"conda install --prefix {computer.root}/conda " in report.first_failure.fix


def test_a_crash_in_listing_devices_is_laid_on_differing_releases(computer):
    computer.plug(A770)
    healthy = check_of(computer.report(), "level-zero.versions")
    assert healthy.status == "ok" and "the driver for 1.6" in healthy.summary

    problem = "listing torch's devices crashed (Segmentation fault)"
    computer.outcomes["torch"] = Outcome(TORCH, problem, crashed=True)
    report = computer.report()
    assert complaints(report) == {"level-zero.versions": "fail"}
    assert "libze1" in report.first_failure.fix and "libze-intel-gpu1" in report.first_failure.fix


@pytest.mark.parametrize(("loader", "driver"), [([1, 9], [1, 13]), ([1, 14], [1, 3])])
def test_releases_far_apart(computer, loader, driver):
    computer.plug(A770)
    facts = {"loader_api": loader, "loader_version": [1, 0, 0], "driver_apis": [driver]}
    computer.outcomes["libraries"] = Outcome(facts)
    assert complaints(computer.report()) == {"level-zero.versions": "warn"}


def test_a_container_that_forbids_pidfd(computer):
    computer.plug(MAX_1550)
    computer.write(".dockerenv")
    computer.set(PYTHONPATH=computer.write("site/sitecustomize.py", SECCOMP).parent)
    computer.outcomes["pidfd"] = run_probe(Probe("pidfd"), 120)
    computer.set(PYTHONPATH=None)
    report = computer.report()
    assert complaints(report) == {"host.pidfd": "warn"}
    check = check_of(report, "host.pidfd")
    assert "not permitted" in check.summary and "--cap-add SYS_PTRACE" in check.fix


def test_a_kernel_cache_that_others_may_write(computer):
    computer.plug(A770)
    folder = computer.write("cache/a.spv").parent
    folder.chmod(0o777)
    computer.set(DS_XPU_CACHE=folder)
    report = computer.report()
    assert complaints(report) == {"compiler.cache": "warn"}
    subprocess.run(["bash", "-c", check_of(report, "compiler.cache").fix.splitlines()[1]])
    assert complaints(computer.report()) == {}


def test_a_patch_that_stands_aside(computer):
    computer.plug(A770)
    row = {"patch": "p", "applied": False, "stood_aside": True, "why": "it moved", "tested": "X 1"}
    facts = computer.examine().probe("deepspeed").facts | {"patches": [row]}
    computer.outcomes["deepspeed"] = Outcome(facts)
    report = computer.report()
    assert complaints(report) == {"deepspeed.patches": "warn"}
    assert rows_of(report, "patches") == [{"patch": "p", "applied": False, "why": "it moved"}]
