"""System tools that tests need. `.ci/install-*.sh` put the ones from packages under `.tools/`."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from filelock import FileLock

REPO = Path(__file__).resolve().parents[2]
TOOLS = REPO / ".tools"


def missing(reason):
    """Skip, or fail where every tool was meant to be installed."""
    if os.environ.get("DS_XPU_TEST_NO_SKIPS") == "1":
        pytest.fail(reason)
    pytest.skip(reason)


def require_program(name, package):
    return shutil.which(name) or missing(f"{name} is not on PATH: install {package}")


def require_path(path, installer):
    return Path(path) if Path(path).exists() else missing(f"{path} is missing: run {installer}")


def digest(facts):
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def shared_library(folder, arguments, inputs):
    """Built under `.tools/folder`, once for each value of `inputs`."""
    command = [require_program("g++", "g++"), "-std=c++20", "-O1", "-shared", "-fPIC", *arguments]
    library = TOOLS / folder / f"{digest([command, inputs])}.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            unfinished = library.with_suffix(".part")
            subprocess.run([*command, "-o", unfinished], check=True)
            unfinished.rename(library)
    return library
