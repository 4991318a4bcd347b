"""The rates that the self-test last measured on this machine, for the planner."""

import json
import os
import socket
from pathlib import Path

from ds_xpu import settings


def _path() -> Path:
    # A cluster's nodes share their home folder, and need not be alike.
    return settings.cache_dir() / f"rates-{socket.gethostname()}.json"


def save(rates: dict[str, float]) -> None:
    path = _path()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    unfinished = path.with_suffix(f".{os.getpid()}.part")
    unfinished.write_text(json.dumps(rates))
    unfinished.replace(path)


def load() -> dict[str, float]:
    """By the names of `cards.Rates`."""
    return json.loads(_path().read_text()) if _path().exists() else {}
