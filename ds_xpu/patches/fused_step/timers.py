"""Keeps DeepSpeed's wall-clock breakdown filled in."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def timed(timers: Any, name: str) -> Iterator[None]:
    timers(name).start()
    try:
        yield
    finally:
        timers(name).stop()
