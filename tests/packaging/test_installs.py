"""However ds_xpu is installed, it runs the same job, and uninstalling leaves nothing active."""

import shutil
import zipfile

import pytest

from tests.rigs.launch import free_port
from tests.rigs.tools import require_program
from tests.training.example_runs import CONFIGS, arguments

# Prints which accelerator ran the example, with which kernels, from which copy of the package.
JOB = """
import runpy, sys
sys.path.insert(0, {examples!r})
runpy.run_module("train", run_name="__main__")

import deepspeed, ds_xpu.runtime.kernels as kernels
accelerator = type(deepspeed.get_accelerator())
print(accelerator.__name__, dict(kernels.launch_counts()), "from", kernels.__file__)
"""


def install_wheel(fresh, checkout):
    fresh.pip("wheel", "--no-deps", "--wheel-dir", fresh.path, checkout)
    (wheel,) = fresh.path.glob("ds_xpu-*.whl")
    # DeepSpeed would import a top-level `op_builder` or `accelerator`.
    top_level = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {name for name in top_level if "dist-info" not in name} == {"ds_xpu", "ds_xpu_hook.pth"}
    fresh.pip("install", "--no-deps", "--ignore-installed", wheel)


def install_from_git(fresh, checkout):
    git = [require_program("git", "git"), "-C", checkout]
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    fresh.run(*git, "init")
    fresh.run(*git, "add", ".", ":!.venv")
    fresh.run(*git, *author, "commit", "--no-gpg-sign", "--message=test")
    # pip cannot clone from a path with a space.
    origin = checkout.with_name("origin")
    (checkout / ".git").rename(origin)
    fresh.pip("install", "--no-deps", "--ignore-installed", f"git+{origin.as_uri()}")


def install_editable(fresh, checkout):
    fresh.pip("install", "--no-deps", "--ignore-installed", "--editable", checkout)


def installed_files(fresh):
    paths = [*fresh.packages.rglob("*"), *fresh.path.glob("bin/*")]
    return {path for path in paths if "__pycache__" not in path.parts}


@pytest.mark.parametrize("install", [install_wheel, install_from_git, install_editable])
def test_an_install_trains_and_uninstalls_without_a_trace(fresh, checkout, install):
    before = installed_files(fresh)
    install(fresh, checkout)
    home = checkout if install is install_editable else fresh.packages
    if home != checkout:
        for folder in ("ds_xpu", "csrc", "op_builder"):
            shutil.rmtree(checkout / folder)
    assert "usage" in fresh.run(fresh.path / "bin/ds_xpu_report", "--help").lower()

    (fresh.path / "job.py").write_text(JOB.format(examples=str(checkout / "examples")))
    job = ["job.py", *arguments(CONFIGS / "zero2.json", "saved", steps=3)]
    # One rank started by hand. The quickstart's tests go through the launcher.
    rank = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1}
    output = fresh.run(fresh.python, *job, MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port(), **rank)
    kernels = ["square_sums_bf16", "square_sums_total", "partition_adam_fp32_bf16"]
    launches = dict.fromkeys(kernels, 3) | {"checksum_words": 6}
    assert f"HostAccelerator {launches} from {home}/ds_xpu/runtime/kernels.py" in output

    fresh.pip("uninstall", "--yes", "ds_xpu")
    assert installed_files(fresh) == before
    look = "import importlib.util; print(importlib.util.find_spec('ds_xpu'))"
    assert fresh.run(fresh.python, "-c", look) == "None\n"
