"""What ds_xpu tells the user. All of it is a warning, since Python shows nothing lower unasked."""

import logging
from functools import cache


def warn(message: str) -> None:
    logging.getLogger("ds_xpu").warning(f"ds_xpu: {message}")


warn_once = cache(warn)
