"""Runs a measurement in a process of its own, where no other has left patches or memory."""

import json
import os
import pkgutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any


def isolated(
    function: Callable[..., Any],
    *arguments: Any,
    ranks: Sequence[dict[str, str]] = ({},),
    prefix: Sequence[str] = (),
) -> Any:
    """What the first of `ranks` returned. Each of those is a process's own variables."""
    name = f"{function.__module__}:{function.__name__}"
    with TemporaryDirectory() as folder:
        results = [Path(folder, str(rank)) for rank in range(len(ranks))]
        command = [*prefix, sys.executable, "-m", __name__, name, json.dumps(arguments)]
        children = [
            subprocess.Popen([*command, result], env=os.environ | variables)
            for result, variables in zip(results, ranks, strict=True)
        ]
        try:
            if any(child.wait() for child in children):
                raise RuntimeError(f"{name}{arguments} failed")
        finally:
            for child in children:
                child.kill()
        return json.loads(results[0].read_text())


def as_ranks(count: int, port: int) -> list[dict[str, str]]:
    """On host devices, over loopback."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_SIZE", "DS_XPU_HOST_DEVICES"), count)
    shared |= {"OMP_NUM_THREADS": 1}
    each = ({**shared, "RANK": rank, "LOCAL_RANK": rank} for rank in range(count))
    return [{name: str(value) for name, value in variables.items()} for variables in each]


if __name__ == "__main__":
    function_name, given, path = sys.argv[1:]
    Path(path).write_text(json.dumps(pkgutil.resolve_name(function_name)(*json.loads(given))))
    sys.stdout.flush()
    os._exit(0)  # unpinning tens of gigabytes would take longer than the measurement
