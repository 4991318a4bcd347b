"""Runs inside a node's launcher, and ends that node's ranks when any rank of the job is lost.

XCCL has no watchdog, so the survivors would wait in their next collective for ever. The launcher is
the place for this: it knows each rank's exit status, and no collective can block it.
"""

import logging
import os
import signal
import subprocess
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil

from ds_xpu.launch.lifeline import Lifeline, Node

# From SIGTERM to SIGKILL. A handler written in Python never runs in a rank that is blocked.
GRACE_SECONDS = 20
_POLL_SECONDS = 0.1

logger = logging.getLogger("ds_xpu")
_Popen: Any = subprocess.Popen  # a launcher's is replaced


@dataclass
class _Rank:
    environ: Mapping[str, str]
    popen: Any
    process: psutil.Process
    succeeded: bool = False


class Supervisor:
    def __init__(self, node_variable: str, node_count_variable: str) -> None:
        """The variables through which this launcher tells a rank of its node."""
        self._node_variables = node_variable, node_count_variable
        self._ranks: list[_Rank] = []
        self._lifeline: Lifeline | None = None
        self._started = False
        self._ending = threading.Lock()  # taken once, by whatever ends the job first

    def has_ranks(self) -> bool:
        return bool(self._ranks)

    def popen_class(self) -> type:
        """For the launcher to start its ranks with."""
        supervisor = self

        class Popen(_Popen):
            def __init__(self, *args: Any, env: Any = None, **kwargs: Any) -> None:
                super().__init__(*args, env=env, **kwargs)
                self.rank = None
                if env and env.keys() >= {"RANK", *supervisor._node_variables}:
                    self.rank = _Rank(dict(env), self, psutil.Process(self.pid))
                    supervisor._ranks.append(self.rank)

            def poll(self) -> int | None:
                if self.rank is None:
                    return super().poll()
                # By its first poll, a launcher has started every rank and is ready for SIGTERM.
                supervisor._start()
                status = supervisor._poll(self.rank)
                self.rank.succeeded = status == 0
                return status

        return Popen

    def finish(self) -> None:
        """Call as the launcher ends."""
        if self._ending.acquire(blocking=False) and self._lifeline:
            stopped = f"{self._ranks_in_words()} lost: the launcher there was stopped"
            self._lifeline.tell(None if all(rank.succeeded for rank in self._ranks) else stopped)
        if self._lifeline:
            self._lifeline.wait(GRACE_SECONDS)

    def _start(self) -> None:
        if self._started:
            return
        self._started = True
        environ = self._ranks[0].environ
        number, count = (int(environ[name]) for name in self._node_variables)
        if count > 1:
            master = environ["MASTER_ADDR"], int(environ["MASTER_PORT"])
            node = Node(number, count, self._ranks_in_words(), *master)
            self._lifeline = Lifeline(node, self._lose_elsewhere)
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        """Sooner than the launcher would, so that the first rank to die is the one named."""
        while not self._ending.locked():
            for rank in self._ranks:
                self._poll(rank)
            time.sleep(_POLL_SECONDS)

    def _poll(self, rank: _Rank) -> int | None:
        if status := _Popen.poll(rank.popen):
            how = f"exited with status {status}"
            if status < 0:
                how = f"got signal {-status} ({signal.strsignal(-status)})"
            self._lose(f"rank {rank.environ['RANK']} on {os.uname().nodename} is lost: it {how}")
        return status

    def _lose_elsewhere(self, loss: str) -> None:
        if self._lose(loss):
            os.kill(os.getpid(), signal.SIGTERM)  # on which the launcher ends its ranks, and fails

    def _lose(self, loss: str) -> bool:
        if not self._ending.acquire(blocking=False):
            return False
        logger.error(f"ds_xpu: {loss}. Ending the job.")
        if self._lifeline:
            self._lifeline.tell(loss)
        # DeepSpeed would wait 30 seconds for each rank in turn.
        timer = threading.Timer(GRACE_SECONDS, self._kill_ranks)
        timer.daemon = True
        timer.start()
        return True

    def _kill_ranks(self) -> None:
        for rank in self._ranks:
            with suppress(psutil.Error):
                for process in [rank.process, *rank.process.children(recursive=True)]:
                    with suppress(psutil.Error):
                        process.kill()

    def _ranks_in_words(self) -> str:
        first, last = (self._ranks[index].environ["RANK"] for index in (0, -1))
        host = os.uname().nodename
        return (
            f"rank {first} on {host} is" if first == last else f"ranks {first}-{last} on {host} are"
        )
