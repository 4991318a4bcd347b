"""The calls that reach the driver, as Level Zero's validation layer logs them."""

import os
import re
import tempfile
from contextlib import contextmanager
from typing import NamedTuple

VARIABLES = {
    "ZE_ENABLE_VALIDATION_LAYER": "1",
    "ZE_ENABLE_PARAMETER_VALIDATION": "1",
    "ZEL_ENABLE_LOADER_LOGGING": "1",
    "ZEL_LOADER_LOGGING_LEVEL": "trace",
    "ZEL_LOADER_LOGGING_ENABLE_SUCCESS_PRINT": "1",
    "ZEL_LOADER_LOG_CONSOLE": "1",  # a log file would be buffered
}
_STDERR = 2
_CALL = re.compile(r"(?:SUCCESS|ERROR) \(ZE_RESULT_(\w+)\) in (\w+)\((.*)")


class Call(NamedTuple):
    result: str
    name: str
    arguments: str


@contextmanager
def recording():
    """Gives a list that, after the block, holds the calls made within it."""
    calls, original = [], os.dup(_STDERR)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        os.dup2(log.fileno(), _STDERR)
        try:
            yield calls
        finally:
            os.dup2(original, _STDERR)
            os.close(original)
        log.seek(0)
        calls += [Call(*fields) for fields in _CALL.findall(log.read())]
