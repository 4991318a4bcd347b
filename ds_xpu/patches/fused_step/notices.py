"""What rank 0 says about the optimizer step."""

import logging
from functools import cache

from deepspeed import comm as dist

_logger = logging.getLogger("ds_xpu")


def tell(message: str) -> None:
    # As a warning, since Python shows nothing lower unless the script sets up logging.
    if dist.get_rank() == 0:
        _logger.warning(f"ds_xpu: {message}")


tell_once = cache(tell)
