"""A job that asks for expandable segments starts only if its collectives still work."""

import os
from functools import wraps
from typing import Any

from ds_xpu.launch import hazards
from ds_xpu.launch.rank import current_placement
from ds_xpu.patches import Patch

_SIZES = (8, 1 << 22)  # oneCCL stages small tensors, and opens a peer's memory for large ones


def _check(device: Any) -> None:
    import torch

    from ds_xpu.launch.known_values import wrong_collectives

    hazard = next(hazards.of_allocator(os.environ))
    # Under `mp.spawn` no rank has chosen its device yet, and XCCL hangs if all take the first.
    own = torch.xpu.current_device() if current_placement() else torch.distributed.get_rank()
    device = device or torch.device("xpu", own % torch.xpu.device_count())
    try:
        wrong = [f"{each} is wrong" for each in wrong_collectives(device, [torch.float32], _SIZES)]
    except RuntimeError as error:
        wrong = [str(error)]
    if wrong:
        raise RuntimeError(f"{hazard.problem} Here, {wrong[0]}. Run: {hazard.command}")


def _wrap_init() -> None:
    import torch
    import torch.distributed as dist

    stock = dist.init_process_group

    @wraps(stock)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        stock(*args, **kwargs)
        serves_xpus = "ccl" in str(dist.get_backend_config()) and torch.xpu.is_available()
        if serves_xpus and dist.get_world_size() > 1 and any(hazards.of_allocator(os.environ)):
            _check(kwargs.get("device_id"))

    dist.init_process_group = dist.distributed_c10d.init_process_group = init_process_group


PATCH = Patch(
    name="expandable_segments",
    reason="With expandable segments, oneCCL's sums can be wrong, and torch 2.14 says nothing.",
    replaces=("torch.distributed:init_process_group",),
    apply=_wrap_init,
    after="torch",
)
