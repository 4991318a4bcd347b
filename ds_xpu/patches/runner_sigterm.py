"""The `deepspeed` command passes SIGTERM on to what it started. Stock, it does so only for pdsh."""

import os
import signal
import sys
import threading
from contextlib import suppress
from functools import wraps
from typing import Any

import psutil

from ds_xpu.patches import Patch


def _stop_children(number: int, frame: object) -> None:
    """Each child is a launcher, which ends its own ranks."""
    children = psutil.Process().children()
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.terminate()
    psutil.wait_procs(children)
    sys.exit(128 + number)


def _wrap_main() -> None:
    from deepspeed.launcher import runner

    stock_main = runner.main

    @wraps(stock_main)
    def main(*args: Any, **kwargs: Any) -> Any:
        # For --launcher slurm: unasked, srun leaves the other tasks running when one fails.
        os.environ.setdefault("SLURM_KILL_BAD_EXIT", "1")
        in_main_thread = threading.current_thread() is threading.main_thread()
        if in_main_thread and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, _stop_children)
        return stock_main(*args, **kwargs)

    runner.main = main


PATCH = Patch(
    name="runner_sigterm",
    reason="SIGTERM ends the `deepspeed` command and leaves its ranks running.",
    replaces=("deepspeed.launcher.runner:main",),
    apply=_wrap_main,
    after="deepspeed.launcher.runner",
)
