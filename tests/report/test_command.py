"""The whole command, with every probe real."""

import json
import os
import pty
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from ds_xpu.cli import main
from tests.rigs import launch

COMMAND = str(Path(sys.executable).with_name("ds_xpu_report"))


def statuses(document, *wanted):
    return {check["id"] for check in document["checks"] if check["status"] in wanted}


@pytest.fixture
def broken_torch(tmp_path, monkeypatch):
    def install(source):
        (tmp_path / "torch.py").write_text(source)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        monkeypatch.setenv("DS_XPU_HOST_DEVICES", "2")

    return install


def test_healthy_host_devices_and_nothing_left_behind(tmp_path):
    for name in ("home", "work"):
        (tmp_path / name).mkdir()
    (tmp_path / "work/random.py").write_text(
        "raise SystemExit('a script of the user, not a module')"
    )
    env = {
        name: value for name, value in launch.environment("host", 3).items() if "CACHE" not in name
    }
    env |= {"HOME": str(tmp_path / "home"), "HF_TOKEN": "hunter2hunter2"}
    before = set(tmp_path.rglob("*"))
    command = [COMMAND, "--json", "--timeout", "300"]
    run = subprocess.run(command, env=env, cwd=tmp_path / "work", capture_output=True, text=True)

    document = json.loads(run.stdout)
    assert (run.returncode, run.stderr, statuses(document, "warn", "fail")) == (0, "", set())
    assert document["schema"] == 1 and len(document["devices"]) == 3
    assert all(list(check) == ["id", "status", "summary", "fix"] for check in document["checks"])
    assert {"torch.compute", "deepspeed.accelerator", "host.cpu"} <= statuses(document, "ok")
    assert {op["provider"] for op in document["ops"]} == {"ds_xpu", "deepspeed", "unavailable"}
    assert "hunter2" not in run.stdout
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("source", "timeout", "words"),
    [
        ("import ctypes; ctypes.string_at(0)", 300, "import torch crashed (Segmentation fault)"),
        ("import signal; signal.pause()", 4, "import torch did not finish in 4 s"),
        ("import os; print('giving up', flush=True); os._exit(3)", 300, "status 3: giving up"),
        ("raise ModuleNotFoundError('No torch', name='torch')", 300, "not installed"),
    ],
)
def test_a_torch_that_does_not_import(broken_torch, run_json, source, timeout, words):
    broken_torch(source)
    status, document = run_json("--selftest", "--timeout", timeout)
    assert (status, document["first_failure"]) == (1, "torch.import")
    assert words in next(c["summary"] for c in document["checks"] if c["id"] == "torch.import")
    assert {"torch.compute", "deepspeed.import", "selftest.kernels"} <= statuses(document, "skip")


def test_terminating_the_report_ends_its_probes(broken_torch, tmp_path):
    mark = tmp_path / "started"
    broken_torch(f"import signal; open({str(mark)!r}, 'w'); signal.pause()")
    report = psutil.Popen([COMMAND, "--timeout", "600"])
    while not mark.exists() and report.poll() is None:
        time.sleep(0.05)
    probes = report.children()
    report.terminate()
    report.wait()
    assert probes and not any(probe.is_running() for probe in probes)


def test_colour_on_a_terminal_and_plain_in_a_pipe():
    log = b"RuntimeError: [bold]could not create an engine \x1b]0;title\x07\n"
    command = [COMMAND, "explain", "-"]
    piped = subprocess.run(command, input=log, capture_output=True)
    assert piped.returncode == 1 and piped.stdout.startswith(b"log.onednn-engine: ")
    assert b"\x1b" not in piped.stdout and b"[bold]could" in piped.stdout
    assert not any(line.endswith(b" ") for line in piped.stdout.splitlines())

    screen, terminal = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "30"}
    subprocess.run(command, input=log, stdout=terminal, env=env)
    shown = os.read(screen, 1 << 16)
    os.close(screen), os.close(terminal)
    assert b"\x1b[1;31m" in shown and b"\x1b]0;" not in shown
    assert b"unset OCL_ICD_VENDORS OCL_ICD_FILENAMES" in shown  # a command is never wrapped


def test_json_may_come_before_the_command(tmp_path, capsys):
    (tmp_path / "log").write_text("all well\n")
    assert main(["--json", "explain", str(tmp_path / "log")]) == 0
    assert json.loads(capsys.readouterr().out)["checks"][0]["id"] == "log.unknown"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("explain /nowhere/log", "No such file"),
        ("config /", "Is a directory"),
        ("hostfile /dev/zero", "over the limit"),
        ("config x --params lots", "not a whole number"),
        ("config x --params nan", "not a whole number"),
        ("config x --gpus 0", "not a whole number"),
        ("config x --gpus 4 --nodes 3", "whole job"),
        ("config x --device a770", "needs --params"),
        ("config x --device h100", "invalid choice"),
        ("--timeout -1", "seconds"),
        ("--selftest --build", "not allowed"),
        ("--build explain -", "do not go with"),
    ],
)
def test_bad_usage(arguments, words, capsys):
    with pytest.raises(SystemExit) as exit_info:
        main(arguments.split())
    assert exit_info.value.code == 2 and words in capsys.readouterr().err
