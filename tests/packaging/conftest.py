import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.rigs.launch import BIN, environment
from tests.rigs.tools import REPO

SOURCES = "pyproject.toml setup.py MANIFEST.in README.md ds_xpu_hook.pth"
SOURCE_FOLDERS = "ds_xpu csrc op_builder examples scripts"


class Venv:
    """A new environment that borrows this one's packages, but not its ds_xpu or its .pth files."""

    def __init__(self, path):
        self.path = path
        self.python = path / "bin/python"
        venv.create(path, symlinks=True)
        self.packages = Path(sysconfig.get_path("purelib", vars={"base": path}))
        (self.packages / "borrowed.pth").write_text(sysconfig.get_path("purelib") + "\n")
        for name in ("deepspeed", "trl"):  # each starts its ranks with its own interpreter
            launcher = path / "bin" / name
            launcher.write_text(f"#!/usr/bin/env python\n{(BIN / name).read_text()}")
            launcher.chmod(0o755)

    def run(self, *command, device="host", devices=2, check=True, **variables):
        """Runs outside any checkout, with no way to download. A variable set to None is unset."""
        env = environment(device, devices)
        if device == "host":
            env.pop("PYTHONPATH")
        env["PATH"] = f"{self.path / 'bin'}:{env['PATH']}"
        # pip reads the second as "isolate the build: no".
        env |= {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", **variables}
        env = {name: str(value) for name, value in env.items() if value is not None}
        done = subprocess.run(
            command,
            env=env,
            cwd=self.path,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        assert not (check and done.returncode), done.stdout[-6000:]
        return done.stdout

    def pip(self, *arguments):
        return self.run(self.python, "-m", "pip", *arguments)


@pytest.fixture
def checkout(tmp_path):
    """A copy of the sources, so that no build writes into the working tree."""
    copy = tmp_path / "check out"
    for folder in SOURCE_FOLDERS.split():
        shutil.copytree(REPO / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in SOURCES.split():
        shutil.copy(REPO / file, copy)
    return copy


@pytest.fixture
def fresh(checkout):
    """The environment is where the scripts would put it."""
    return Venv(checkout / ".venv")
