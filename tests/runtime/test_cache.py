import os
import signal
import stat
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from ds_xpu import settings
from ds_xpu.runtime import cache, trust
from ds_xpu.runtime.cache import fetch
from ds_xpu.runtime.errors import KernelError
from tests.rigs.tools import missing, require_program

STRANGER = 54321
FETCH = """
from ds_xpu.runtime.cache import fetch
for name in "ab":
    assert fetch(name, [], lambda output: output.write_bytes(b"x" * 100_000)) == b"x" * 100_000
    assert fetch(name, [], build=None) == b"x" * 100_000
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
        assert fetch("entry", inputs, build) == b"built"
    assert build.call_count == 2


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b"", lambda b: b"B" + b[1:]])
def test_a_damaged_entry_is_rebuilt(folder, damage):
    fetch("entry", [], builder())
    (path,) = folder.glob("*-entry")
    path.write_bytes(damage(path.read_bytes()))
    assert fetch("entry", [], builder(b"again")) == b"again"


def test_another_tools_entry_serves_only_where_there_is_no_tool(folder):
    assert fetch("entry", [], builder(b"old"), maker="icpx 1") == b"old"
    assert fetch("entry", [], builder(b"again"), maker="icpx 1") == b"old"
    assert fetch("entry", [], builder(b"new"), maker="icpx 2") == b"new"
    assert fetch("entry", [], builder(b"no tool")) == b"new"


def give_away(path, user=-1, group=-1):
    if os.getuid() != 0:
        missing("giving a file to another user needs root")
    os.chown(path, user, group)


def share_with_a_group(path):
    give_away(path, group=STRANGER)
    path.chmod(0o775)


OPENINGS = {
    "every user may write": lambda path: path.chmod(0o1777),
    "its group may write": share_with_a_group,
    f"belongs to user {STRANGER}": lambda path: give_away(path, STRANGER),
}


@pytest.mark.parametrize("reason", OPENINGS)
def test_a_folder_that_others_may_write_is_neither_read_nor_written(folder, reason, caplog):
    fetch("entry", [], builder(b"theirs"))
    OPENINGS[reason](folder)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert fetch("entry", [], builder(b"ours")) == b"ours"
    assert reason in caplog.text and "Set DS_XPU_CACHE" in caplog.text
    assert fetch("another", [], builder()) == b"built"
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    assert reason in cache.refusal() and reason in cache.folder_distrust()


@pytest.mark.parametrize("reason", OPENINGS)
def test_an_entry_that_others_could_have_written_is_replaced(folder, reason):
    fetch("entry", [], builder(b"theirs"))
    OPENINGS[reason](*folder.glob("*-entry"))
    assert fetch("entry", [], builder(b"ours")) == b"ours"
    assert fetch("entry", [], builder(b"again")) == b"ours"


@pytest.mark.parametrize(("filler", "trusted"), [(0, True), (STRANGER, True), (65534, False)])
def test_root_and_the_owner_of_the_install_may_fill_a_cache(folder, monkeypatch, filler, trusted):
    fetch("entry", [], builder(b"theirs"))
    for path in (folder, *folder.iterdir()):
        give_away(path, filler)
    monkeypatch.setattr(os, "geteuid", lambda: STRANGER + 1)
    monkeypatch.setattr(trust, "_install_owner", lambda: filler or STRANGER)
    assert (cache.folder_distrust() is None) == trusted
    if trusted:
        assert fetch("entry", [], builder(b"ours")) == b"theirs"


def test_a_group_of_one_may_write_unless_an_acl_widens_it(folder):
    fetch("entry", [], builder())
    give_away(folder, 0, 0)
    folder.chmod(0o775)
    assert cache.folder_distrust() is None
    # (tag, permissions, id) for the owner, a named user, the group, the mask and others.
    entries = [(1, 7, -1), (2, 7, STRANGER), (4, 5, -1), (16, 7, -1), (32, 5, -1)]
    acl = struct.pack("I", 2) + b"".join(struct.pack("HHi", *entry) for entry in entries)
    try:
        os.setxattr(folder, "system.posix_acl_access", acl)
    except OSError:
        missing("the temporary folder's file system has no ACLs")
    assert cache.folder_distrust() == "its group may write to it"


def test_under_umask_0_nothing_is_made_that_others_may_write(tmp_path, monkeypatch):
    monkeypatch.setenv("DS_XPU_CACHE", str(tmp_path / "new" / "cache"))
    umask = os.umask(0)
    try:
        fetch("entry", [], builder())
    finally:
        os.umask(umask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o755, 0o644}


def test_a_failed_build_leaves_no_entry(folder):
    with pytest.raises(KernelError, match="could not build entry"):
        fetch("entry", [], lambda output: None)
    assert fetch("entry", [], builder()) == b"built"


def test_a_builder_killed_while_it_holds_the_lock_blocks_nobody(folder, tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    child = subprocess.Popen([sys.executable, "-c", STALL], stdout=subprocess.PIPE, env=environment)
    with child, ThreadPoolExecutor() as pool:
        assert child.stdout.readline() == b"building\n"
        waiting = pool.submit(fetch, "entry", [], builder())
        child.send_signal(signal.SIGKILL)
        assert waiting.result(timeout=60) == b"built"


@pytest.mark.parametrize(
    ("options", "reason"), [("ro", "Read-only file system"), ("size=4k", "No space left on device")]
)
def test_an_unwritable_folder_costs_one_warning(folder, options, reason):
    unshare = [require_program("unshare", "util-linux"), "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"], capture_output=True).returncode:
        missing("this user may not make a mount namespace")
    folder.mkdir()
    mount = 'mount -t tmpfs -o "$0,mode=755" tmpfs "$DS_XPU_CACHE" && exec "$@"'
    errors = python(FETCH, [*unshare, "sh", "-c", mount, options]).stderr
    assert errors.count("cannot be written") == 1
    assert reason in errors


@pytest.mark.slow
def test_kernels_run_with_no_cache_at_all(folder):
    folder.touch()  # a file, which even root cannot use as a folder
    finished = python(RUN_LION)
    assert finished.stdout == LION_RAN
    assert "Set DS_XPU_CACHE" in finished.stderr


@pytest.mark.slow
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
