"""System tools that tests need. `.ci/install-*.sh` put the ones from packages under `.tools/`."""

import os
import shutil
from pathlib import Path

import pytest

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
