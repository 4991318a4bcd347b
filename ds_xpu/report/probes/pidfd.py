"""oneCCL's own test for pidfd: copy a file descriptor out of this very process."""

import ctypes
import os
from collections.abc import Iterator

from ds_xpu.commands.child import Facts

# The same on every architecture. Python wraps only the first, and not in every build.
_PIDFD_OPEN, _PIDFD_GETFD = 434, 438
_STANDARD_OUTPUT = 1


def run() -> Iterator[Facts]:
    yield {"step": "calling pidfd_getfd"}
    syscall = ctypes.CDLL(None, use_errno=True).syscall
    pidfd = syscall(_PIDFD_OPEN, os.getpid(), 0)
    works = pidfd >= 0 and syscall(_PIDFD_GETFD, pidfd, _STANDARD_OUTPUT, 0) >= 0
    yield {"errno": 0 if works else ctypes.get_errno()}
