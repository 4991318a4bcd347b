import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from ds_xpu.cli import main
from tests.report.computer import Computer
from tests.rigs import level_zero

JUDGED_PREFIXES = ("ZE_", "ONEAPI_", "OCL_", "SYCL_", "CCL_", "FI_", "DS_XPU_HOST", "DS_ACCEL")


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith(JUDGED_PREFIXES) or name in (
            "FORCE_COLOR",
            "NO_COLOR",
            "DS_XPU_DISABLE",
        ):
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def drivers(tmp_path_factory):
    return level_zero.build_drivers(tmp_path_factory.mktemp("drivers"))


@pytest.fixture
def computer(drivers, monkeypatch):
    # Not under tmp_path, which other users cannot enter.
    root = Path(tempfile.mkdtemp())
    root.chmod(0o755)
    yield Computer(root, drivers, monkeypatch)
    shutil.rmtree(root)


@pytest.fixture
def run_json(capsys):
    """The command's exit status and its JSON."""

    def run(*arguments):
        status = main([*map(str, arguments), "--json"])
        return status, json.loads(capsys.readouterr().out)

    return run
