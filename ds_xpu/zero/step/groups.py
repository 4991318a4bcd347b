"""Readies an optimizer's parameter groups for being flattened."""

import gc
from typing import Any

from deepspeed.runtime import lr_schedules
from deepspeed.runtime.utils import is_optimized_parameter
from torch.optim.lr_scheduler import LRScheduler

from ds_xpu.zero.wire.agreement import ranks_agree

# What the schedulers of torch and DeepSpeed keep for each group.
_PER_GROUP = (
    *("base_lrs", "_last_lr", "lr_lambdas", "max_lrs", "min_lrs", "min_lr", "delta_lrs"),
    *("org_lrs", "base_momentums", "max_momentums", "min_moms", "max_moms"),
)


def drop_untrained(optimizer: Any, keep_frozen: bool = False) -> None:
    """DeepSpeed drops an empty group behind its scheduler's back, and crashes on a frozen one."""
    kept = [
        index
        for index, group in enumerate(optimizer.param_groups)
        if any(keep_frozen or is_optimized_parameter(param) for param in group["params"])
    ]
    count = len(optimizer.param_groups)
    if len(kept) == count:
        return
    if not kept:
        raise ValueError("The optimizer has no parameter that requires a gradient.")
    optimizer.param_groups[:] = [optimizer.param_groups[index] for index in kept]
    for scheduler in _schedulers_of(optimizer):
        for name in _PER_GROUP:
            values = getattr(scheduler, name, None)
            if isinstance(values, list) and len(values) == count:
                setattr(scheduler, name, [values[index] for index in kept])


def _schedulers_of(optimizer: Any) -> list[Any]:
    """An optimizer does not know its schedulers, and a script need not give DeepSpeed its own."""
    kinds = (LRScheduler, *(getattr(lr_schedules, n) for n in lr_schedules.VALID_LR_SCHEDULES))
    schedulers = (each for each in gc.get_objects() if issubclass(type(each), kinds))
    return [each for each in schedulers if getattr(each, "optimizer", None) is optimizer]


def check_order(engine: Any) -> None:
    places = {param: place for place, param in enumerate(engine.module.parameters())}
    groups = engine.basic_optimizer.param_groups
    order = [[places.get(param) for param in group["params"]] for group in groups]
    if not ranks_agree(order, engine.seq_data_parallel_group):
        raise ValueError(
            "The ranks list the optimizer's parameters in different orders, so ZeRO would mix "
            "their weights. Build the parameter groups from a list, or sort them: the order of a "
            "set differs between processes."
        )
