"""Run probes in child processes, side by side, so that a crash or a hang is only a finding."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# Without the working folder on sys.path, where a stray random.py would pass for a broken torch.
_CHILD = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "from ds_xpu.commands.child import serve; serve(sys.argv[1])"
)
# Importing DeepSpeed or running a matmul would otherwise leave these caches in the home folder.
_CACHE_VARIABLES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "NEO_CACHE_DIR")
_OUTPUT_KEPT = 16_000
_POLL_SECONDS = 0.02
_SECONDS_TO_DIE = 2


@dataclass(frozen=True)
class Probe:
    """A module of `package`, the arguments of its `run`, and variables to set or (None) unset."""

    module: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    variables: Mapping[str, str | None] = field(default_factory=dict)
    package: str = "ds_xpu.report.probes"


@dataclass(frozen=True)
class Outcome:
    """What a probe learned, and, if it did not finish, the step that stopped it and how."""

    facts: dict[str, Any]
    problem: str = ""
    output: str = ""
    crashed: bool = False
    timed_out: bool = False


def run_probe(probe: Probe, timeout: float) -> Outcome:
    return run_probes({probe.module: probe}, timeout)[probe.module]


def run_probes(
    probes: Mapping[str, Probe], timeout: float, *, interdependent: bool = False
) -> dict[str, Outcome]:
    """When one of some interdependent probes fails, the rest are stopped and have no outcome."""
    deadline = time.monotonic() + timeout
    with ExitStack() as cleanup:
        running = {}
        for name, probe in probes.items():
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ds_xpu-")))
            process = _start(probe, folder, timeout)
            cleanup.callback(_stop, process)
            running[name] = process, folder
        while True:
            statuses = {name: process.poll() for name, (process, _) in running.items()}
            if interdependent and any(statuses.values()):
                running = {name: running[name] for name, status in statuses.items() if status}
                break
            if None not in statuses.values() or time.monotonic() > deadline:
                break
            time.sleep(_POLL_SECONDS)
        return {
            name: _outcome(statuses[name], folder, timeout) for name, (_, folder) in running.items()
        }


def _start(probe: Probe, folder: Path, timeout: float) -> subprocess.Popen[bytes]:
    request: dict[str, Any] = {"package": probe.package, "module": probe.module}
    request |= {"arguments": probe.arguments, "timeout": timeout}
    (folder / "request").write_text(json.dumps(request))
    (folder / "facts").touch()
    variables = {**dict.fromkeys(_CACHE_VARIABLES, str(folder)), **os.environ, **probe.variables}
    with open(folder / "output", "wb") as output:
        return subprocess.Popen(
            [sys.executable, "-c", _CHILD, folder],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={name: value for name, value in variables.items() if value is not None},
            start_new_session=True,
        )


def _stop(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    # A process stuck inside a GPU's kernel driver outlives SIGKILL.
    with suppress(subprocess.TimeoutExpired):
        process.wait(_SECONDS_TO_DIE)


def _outcome(exit_status: int | None, folder: Path, timeout: float) -> Outcome:
    facts: dict[str, Any] = {"step": "starting Python"}
    *complete_lines, _ = (folder / "facts").read_text().split("\n")
    for line in complete_lines:
        facts |= json.loads(line)
    with open(folder / "output", "rb") as stream:
        stream.seek(max(stream.seek(0, os.SEEK_END) - _OUTPUT_KEPT, 0))
        output = stream.read(_OUTPUT_KEPT).decode(errors="replace")

    step = facts.pop("step")
    if facts.pop("finished", False):
        return Outcome(facts, "", output)
    if "exception" in facts:
        return Outcome(facts, f"{step} failed: {facts.pop('exception')}", output)
    if exit_status is None:
        return Outcome(facts, f"{step} did not finish in {timeout:g} s", output, timed_out=True)
    if exit_status < 0:
        ending = f"crashed ({signal.strsignal(-exit_status)})"
    else:
        ending = f"exited with status {exit_status}"
    last_words = output.strip().splitlines()[-1:]
    problem = ": ".join([f"{step} {ending}", *(words[:300] for words in last_words)])
    return Outcome(facts, problem, output, crashed=exit_status < 0)
