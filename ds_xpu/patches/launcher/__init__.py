"""Faults of the `deepspeed` command that hide a failure, or that reach beyond the job."""

import os
import re
import shlex
import subprocess
import sys
from functools import wraps
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ds_xpu.patches import Patch

_RUNNER, _BACKENDS = "deepspeed.launcher.runner", "deepspeed.launcher.multinode_runner"
_NO_HOSTFILE = ("", "None", os.devnull)  # how scripts ask for this node alone


class _Child(subprocess.Popen):
    def wait(self, timeout: float | None = None) -> int:
        """The runner takes the negative status of a killed child for success."""
        if super().wait(timeout) < 0:
            self.returncode = 128 - self.returncode
        return self.returncode


def _mend_runner() -> None:
    from deepspeed.launcher import runner

    stock = runner.fetch_hostfile

    @wraps(stock)
    def fetch_hostfile(path: str) -> Any:
        if Path(path).is_file():
            return runner._parse_hostfile(Path(path).read_text("utf-8-sig").splitlines())
        was_named = path != runner.DLTS_HOSTFILE or any(path in word for word in sys.argv)
        if was_named and path not in _NO_HOSTFILE:
            sys.exit(f"--hostfile: there is no file {path}. To train on this node, leave it out.")
        return stock(path)

    runner.fetch_hostfile = fetch_hostfile
    runner.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": _Child})


def _mend_backends() -> None:
    from deepspeed.launcher.multinode_runner import MPICHRunner, PDSHRunner

    stock_pdsh, stock_mpich = PDSHRunner.get_cmd, MPICHRunner.get_cmd

    @wraps(stock_pdsh)
    def pdsh(runner: Any, *args: Any) -> Any:
        command, kill, environment = stock_pdsh(runner, *args)
        # No two running jobs have one address and port.
        meeting = f"--master_addr={runner.args.master_addr} --master_port={runner.args.master_port}"
        pattern = f"deepspeed[.]launcher[.]launch .* {re.escape(meeting)}( |$)"
        return command, [*kill[:-1], shlex.quote(pattern)], environment

    @wraps(stock_mpich)
    def mpich(runner: Any, *args: Any) -> list[str]:
        ours = str(Path(__file__).with_name("mpich_rank.py"))
        command = stock_mpich(runner, *args)
        return [ours if word.endswith("/launcher/launcher_helper.py") else word for word in command]

    PDSHRunner.get_cmd, MPICHRunner.get_cmd = pdsh, mpich


RUNNER = Patch(
    name="runner_failures",
    reason="`deepspeed` trains on one node if its hostfile is missing, and exits 0 if killed.",
    replaces=(f"{_RUNNER}:fetch_hostfile", f"{_RUNNER}:subprocess"),
    apply=_mend_runner,
    after=_RUNNER,
)
BACKENDS = Patch(
    name="pdsh_and_mpich",
    reason="With pdsh, SIGTERM kills the user's other jobs too. With MPICH, a failed job exits 0.",
    replaces=(f"{_BACKENDS}:PDSHRunner.get_cmd", f"{_BACKENDS}:MPICHRunner.get_cmd"),
    apply=_mend_backends,
    after=_RUNNER,
)
