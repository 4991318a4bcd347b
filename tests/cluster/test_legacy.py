"""IPEX 2.8.0 is the real wheel. Only Intel hosts the bindings, so small packages stand in."""

import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from ds_xpu.launch import legacy
from ds_xpu.launch.legacy import BINDINGS, IPEX
from tests.rigs.launch import environment, launch
from tests.rigs.tools import TOOLS, require_path

JOB = Path(__file__).parent / "jobs/beside_legacy.py"
REGISTER_CCL = """
import torch.distributed as dist
make = lambda store, rank, size, timeout: dist.ProcessGroupGloo(store, rank, size)
dist.Backend.register_backend("ccl", make, devices=["cpu", "xpu"])
"""


def install(folder, distribution, module, release, source):
    (folder / f"{module}.py").write_text(source)
    metadata = folder / f"{distribution}-{release}.dist-info/METADATA"
    metadata.parent.mkdir()
    metadata.write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: {release}\n")


def with_packages(device, *folders):
    paths = [environment(device)["PYTHONPATH"], *map(str, folders)]
    return {"PYTHONPATH": os.pathsep.join(paths)}


@pytest.mark.parametrize(
    ("release", "torch", "matches"),
    [
        ("2.8.10+xpu", "2.8.0+xpu", True),
        ("2.5.10+xpu", "2.5.1+cxx11.abi", True),
        ("2.8.10+git0e47515", "2.8.0a0+gitba56102", True),
        ("2.8.10+xpu", "2.13.0+xpu", False),
        ("2.8.0", "2.8.0+xpu", False),
        ("2.8.10+xpu", "2.8.0+cu128", False),
        ("2.8.0", None, False),
    ],
)
def test_a_match_needs_the_same_release_and_device(release, torch, matches):
    assert (legacy.mismatch(release, torch) is None) == matches


@pytest.mark.slow
def test_mismatched_packages_are_never_imported(tmp_path):
    ipex = require_path(TOOLS / "ipex-2.8", ".ci/install-cluster.sh")
    # Intel's bindings import IPEX, and DeepSpeed imports the bindings.
    install(tmp_path, "oneccl_bind_pt", BINDINGS, "2.8.0+xpu", f"import {IPEX}")
    packages = with_packages("simulated", ipex, tmp_path)

    stock = subprocess.run(
        [sys.executable, "-c", "import deepspeed"],
        env=environment("simulated") | packages | {"DS_XPU_DISABLE": "1"},
        capture_output=True,
        text=True,
    )
    assert stock.returncode != 0
    assert "needs to work with PyTorch 2.8" in stock.stdout

    run = launch(JOB, device="simulated", env=packages)
    assert run.results == [{"backend": "xccl", "sum": 2, "loaded": []}] * 2
    assert run.output.count("pip uninstall intel-extension-for-pytorch oneccl_bind_pt") == 1


@pytest.mark.slow
@pytest.mark.parametrize(("asked", "backend"), [("", "xccl"), ("ccl", "ccl")])
def test_matching_packages_load_but_take_over_only_when_asked(tmp_path, asked, backend):
    install(tmp_path, "intel_extension_for_pytorch", IPEX, version("torch"), "")
    install(tmp_path, "oneccl_bind_pt", BINDINGS, version("torch"), REGISTER_CCL)
    variables = with_packages("simulated", tmp_path) | {"DS_XPU_BACKEND": asked}
    run = launch(JOB, device="simulated", env=variables)
    assert run.results == [{"backend": backend, "sum": 2, "loaded": [IPEX, BINDINGS]}] * 2


def test_a_matching_package_that_cannot_load_is_named(tmp_path, monkeypatch):
    broken = "raise OSError('libccl.so.1: cannot open shared object file')"
    install(tmp_path, "oneccl_bind_pt", BINDINGS, version("torch"), broken)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RuntimeError, match=r"libccl\.so\.1.*pip uninstall oneccl_bind_pt"):
        legacy.load_matching()
