import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from ds_xpu import settings
from ds_xpu.runtime.cache import fetch
from ds_xpu.runtime.errors import KernelError
from tests.rigs.tools import missing, require_program

FETCH = """
from ds_xpu.runtime.cache import fetch
for name in "ab":
    entry = fetch(name, [], lambda output: output.write_bytes(b"x" * 100_000))
    assert entry.path.read_bytes().startswith(entry.content) and len(entry.content) == 100_000
"""
STALL = """
import signal
from ds_xpu.runtime.cache import fetch
def build(output):
    output.write_bytes(b"half")
    print("building", flush=True)
    signal.pause()
fetch("entry", [], build)
"""
BUILD_LION = (
    "from ds_xpu.runtime.programs import *; print(len(build(Program('lion', cpu_layout=True))))"
)
RUN_LION = """
import torch
from ds_xpu.ops import lion_step
from ds_xpu.runtime.kernels import launch_counts
p = torch.ones(3)
lion_step([p], [p.clone()], [p.clone()], lr=0.5, betas=(0.9, 0.9))
print(p.tolist(), dict(launch_counts()))
"""
LION_RAN = "[0.5, 0.5, 0.5] {'lion_fp32': 1}\n"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    folder = tmp_path / "a cache, with 'spaces' and $igns"
    monkeypatch.setenv("DS_XPU_CACHE", str(folder))
    return folder


def builder(content=b"built"):
    return Mock(side_effect=lambda output: output.write_bytes(content))


def python(code, prefix=(), **variables):
    command = [*prefix, sys.executable, "-c", code]
    finished = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    return finished


def test_the_default_folder_follows_xdg(monkeypatch, tmp_path):
    monkeypatch.delenv("DS_XPU_CACHE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert settings.cache_dir() == tmp_path / "ds_xpu"


def test_an_entry_is_built_once_for_each_set_of_inputs(folder):
    build = builder()
    for inputs in (["a", "b"], ["a", "b"], ["ab"]):
        assert fetch("entry", inputs, build).content == b"built"
    assert build.call_count == 2


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b"", lambda b: b"B" + b[1:]])
def test_a_damaged_entry_is_rebuilt(folder, damage):
    path = fetch("entry", [], builder()).path
    path.write_bytes(damage(path.read_bytes()))
    assert fetch("entry", [], builder(b"again")).content == b"again"


def test_a_failed_build_leaves_no_entry(folder):
    with pytest.raises(KernelError, match="could not build entry"):
        fetch("entry", [], lambda output: None)
    assert fetch("entry", [], builder()).content == b"built"


def test_a_builder_killed_while_it_holds_the_lock_blocks_nobody(folder, tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    child = subprocess.Popen([sys.executable, "-c", STALL], stdout=subprocess.PIPE, env=environment)
    with child, ThreadPoolExecutor() as pool:
        assert child.stdout.readline() == b"building\n"
        waiting = pool.submit(fetch, "entry", [], builder())
        child.send_signal(signal.SIGKILL)
        assert waiting.result(timeout=60).content == b"built"


@pytest.mark.parametrize(
    ("options", "reason"), [("ro", "Read-only file system"), ("size=4k", "No space left on device")]
)
def test_an_unwritable_folder_costs_one_warning(folder, options, reason):
    unshare = [require_program("unshare", "util-linux"), "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        missing("this user may not make a mount namespace")
    folder.mkdir()
    mount = 'mount -t tmpfs -o "$0" tmpfs "$DS_XPU_CACHE" && exec "$@"'
    errors = python(FETCH, [*unshare, "sh", "-c", mount, options]).stderr
    assert errors.count("cannot write its kernel cache") == 1
    assert reason in errors


def test_kernels_run_with_no_cache_at_all(folder):
    folder.touch()  # a file, which even root cannot use as a folder
    finished = python(RUN_LION)
    assert finished.stdout == LION_RAN
    assert "Set DS_XPU_CACHE" in finished.stderr


def test_eight_ranks_share_one_cold_build_and_a_warm_one_needs_no_compiler(folder, tmp_path):
    counting = tmp_path / "counting-g++"
    counting.write_text('#!/bin/sh\necho >> "$0.calls"\nexec g++ "$@"\n')
    counting.chmod(0o755)
    scratch = tmp_path / "a temporary folder"
    scratch.mkdir()
    variables = {"CXX": str(counting), "TMPDIR": str(scratch)}
    with ThreadPoolExecutor(8) as pool:
        outputs = set(pool.map(lambda _: python(BUILD_LION, **variables).stdout, range(8)))
    assert len(outputs) == 1
    assert (tmp_path / "counting-g++.calls").read_text() == "\n"
    assert not list(scratch.iterdir())
    assert python(RUN_LION, CXX="no-such-compiler", PATH="").stdout == LION_RAN
