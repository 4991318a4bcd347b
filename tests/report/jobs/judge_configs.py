"""Judges each config of a JSON file as the probe would, and reports what that touched."""

import json
import os
import sys
import tempfile
from dataclasses import asdict
from functools import partial
from pathlib import Path

from ds_xpu.planner.config.job import Job
from ds_xpu.planner.config.judge import judge
from tests.rigs.worker import run_scenarios

JUDGE = os.getpid()
TOUCHED = tempfile.TemporaryFile()  # noqa: SIM115 (the trial's forks share it)


def watch_trials(event, arguments):
    """Notes each program started, host contacted, or file written outside a temporary folder."""
    if os.getpid() == JUDGE:
        return
    writes = event == "os.mkdir" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
    if writes and not isinstance(arguments[0], int):
        path = os.path.abspath(arguments[0])
        if path.startswith((os.path.join(tempfile.gettempdir(), "ds_xpu-"), os.devnull)):
            return
    elif event not in ("subprocess.Popen", "socket.connect", "socket.getaddrinfo", "os.system"):
        return
    os.write(TOUCHED.fileno(), f"{event} {arguments[:2]}\n".encode())


def judged(case):
    TOUCHED.seek(0)
    TOUCHED.truncate()
    verdict = asdict(judge(case["config"], Job(**case["job"])))
    TOUCHED.seek(0)
    return verdict | {"touched": TOUCHED.read().decode()}


sys.dont_write_bytecode = True
sys.addaudithook(watch_trials)
cases = json.loads(Path(sys.argv[1]).read_text())
run_scenarios({name: partial(judged, case) for name, case in cases.items()})
