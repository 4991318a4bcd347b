"""Reruns tests on the oldest DeepSpeed that is supported, and on the newest torch."""

import os
import subprocess
import sys
from importlib import metadata

import pytest

from ds_xpu.versions import deepspeed_requirement
from tests.rigs.launch import launch
from tests.rigs.tools import REPO, TOOLS, require_path

pytestmark = [pytest.mark.slow, pytest.mark.other_versions]


def on_path(folder, installer):
    return {"PYTHONPATH": f"{require_path(TOOLS / folder, installer)}{os.pathsep}{REPO}"}


def rerun(variables, package, *arguments):
    def python(*words):
        command = [sys.executable, *words]
        return subprocess.run(command, env=os.environ | variables, cwd=REPO, capture_output=True)

    origin = python("-c", f"import importlib.util as u; print(u.find_spec({package!r}).origin)")
    assert b".tools" in origin.stdout
    finished = python("-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments)
    assert finished.returncode == 0, finished.stdout.decode()[-6000:]


def rerun_on_the_oldest_deepspeed(*arguments):
    (oldest,) = (each.version for each in deepspeed_requirement().specifier if ">" in each.operator)
    rerun(on_path(f"deepspeed-{oldest}", ".ci/install-training.sh"), "deepspeed", *arguments)


@pytest.mark.xdist_group("oldest DeepSpeed")
def test_the_oldest_deepspeed_passes_the_comparisons():
    files = (f"tests/zero/test_{each}.py" for each in ("beside_stock", "route", "released"))
    rerun_on_the_oldest_deepspeed(*files, "tests/upstream/test_wrappers.py")


def test_the_newest_torch_is_not_the_pinned_one():
    folder = require_path(TOOLS / "torch-newest", ".ci/install-newest-torch.sh")
    (newest,) = metadata.distributions(name="torch", path=[str(folder)])
    assert newest.version != metadata.version("torch")


def test_the_patches_of_torch_hold_on_the_newest():
    files = [
        "cluster/test_loopback.py",
        "cluster/test_supervisor.py",
        "patches/test_gloo_shapes.py",
    ]
    variables = on_path("torch-newest", ".ci/install-newest-torch.sh")
    rerun(variables, "torch", "--all", "-k", "not xpu", *(f"tests/{each}" for each in files))


@pytest.mark.parametrize("launcher", ["deepspeed", "torchrun"])
def test_the_example_trains_on_the_newest_torch(launcher):
    run = launch(
        REPO / "examples/train.py",
        *("--deepspeed_config", REPO / "examples/configs/zero2.json", "--steps=3"),
        launcher=launcher,
        env=on_path("torch-newest", ".ci/install-newest-torch.sh"),
    )
    assert "the fused optimizer step is in use" in run.output
    assert "stands aside" not in run.output and "none was supervised" not in run.output
