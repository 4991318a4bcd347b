"""Keeps a process's signal handlers from Intel's runtimes.

The LLVM inside them takes SIGUSR1, SIGTERM and a dozen more when it starts or first compiles. A job
would then miss the signal by which Slurm tells it to save a checkpoint.
"""

import ctypes
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_ROOM_FOR_SIGACTION = 256  # the struct is only copied, so its layout does not matter

_libc = ctypes.CDLL(None)
_one_at_a_time = threading.RLock()  # or a second thread could save, and put back, LLVM's handlers


@contextmanager
def handlers_kept() -> Iterator[None]:
    """Python's `signal` would not do: it sees only its own handlers, from the main thread alone."""
    with _one_at_a_time:
        saved = []
        for number in signal.valid_signals():
            action = ctypes.create_string_buffer(_ROOM_FOR_SIGACTION)
            _libc.sigaction(number, None, action)
            saved.append((number, action, signal.getsignal(number)))
        try:
            yield
        finally:
            for number, action, python_handler in saved:
                # A handler that another thread has set meanwhile is the user's, and stays.
                if signal.getsignal(number) is python_handler:
                    _libc.sigaction(number, action, None)
