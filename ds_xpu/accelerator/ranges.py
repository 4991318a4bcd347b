"""Named ranges, for torch's profiler while it runs and otherwise for ITT tools such as VTune."""

import threading
from collections.abc import Callable

import torch
from torch.profiler import itt


class Ranges(threading.local):
    def __init__(self) -> None:
        self._closers: list[Callable[[], object]] = []
        self._has_itt = itt.is_available()

    def push(self, name: str) -> None:
        # ZeRO-3 opens ranges for every submodule, so they must be nearly free with no profiler on.
        if torch.autograd._profiler_enabled():
            record = torch.profiler.record_function(name)
            record.__enter__()
            self._closers.append(lambda: record.__exit__(None, None, None))
        elif self._has_itt:
            itt.range_push(name)
            self._closers.append(itt.range_pop)
        else:
            self._closers.append(lambda: None)

    def pop(self) -> None:
        if self._closers:
            self._closers.pop()()


RANGES = Ranges()
