"""What ds_xpu tells the user, through the logger named ds_xpu."""

import logging
import sys
from functools import cache

_logger = logging.getLogger("ds_xpu")
if _logger.level == logging.NOTSET:
    _logger.setLevel(logging.INFO)


def warn(message: str) -> None:
    _logger.warning(f"ds_xpu: {message}")


def inform(message: str) -> None:
    """For what needs no action."""
    if _logger.hasHandlers():
        _logger.info(f"ds_xpu: {message}")
    elif _logger.isEnabledFor(logging.INFO):  # without a handler, Python shows only warnings
        print(f"ds_xpu: {message}", file=sys.stderr, flush=True)


warn_once = cache(warn)
