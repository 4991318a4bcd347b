"""The second pass: one kernel for each partition, in place of the optimizer's own step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim import optimizer as torch_optimizer

from ds_xpu.launch.rank import tell
from ds_xpu.ops.core.pieces import joined, size_of
from ds_xpu.ops.optimizers.partition import Partition
from ds_xpu.zero.step.rules import OUR_OPTIMIZERS, RULES, Group, prepare_own_step


class Shard(NamedTuple):
    """What DeepSpeed holds for one of the optimizer's tensors."""

    group: Group
    master: Tensor
    grads: Sequence[Tensor | int]  # end to end; an int is that many zeros
    weight: Tensor  # the model's copy, which may be the master itself


@torch.no_grad()
def update(optimizer: Any, shards: Sequence[Shard], grad_scale: float) -> None:
    """Stands for one call of `optimizer.step()`, with the scaling before and the copying after."""
    optimizer._opt_called = True  # torch's schedulers warn without it
    if is_watched(optimizer):
        _update_through_hooks(optimizer, shards, grad_scale)
        return
    for group, master, grads, weight in shards:
        # ZeRO-3 gives even fp32 adapters a bf16 master, and the kernel writes no wider copy.
        wider = weight.itemsize > master.itemsize
        copy = None if wider or weight.data_ptr() == master.data_ptr() else weight
        partition = Partition(master, _dense(grads, master), grad_scale, copy)
        RULES[type(optimizer)](optimizer, group, partition)
        if wider:
            weight.data.copy_(master)


def _update_through_hooks(optimizer: Any, shards: Sequence[Shard], grad_scale: float) -> None:
    """A hook may read or change the masters and their gradients, so those have to exist."""
    rounds_to_nearest = _has_new_step(optimizer) and not isinstance(optimizer, OUR_OPTIMIZERS)
    if rounds_to_nearest and any(shard.master.dtype == torch.bfloat16 for shard in shards):
        raise RuntimeError(
            f"The script has replaced optimizer.step, and {type(optimizer).__name__}'s own step "
            "rounds bf16 masters to nearest, so the model would hardly learn. Use "
            "optimizer.register_step_pre_hook or ds_xpu.optim.AdamW, or remove "
            "bf16_master_weights_and_grads from the config."
        )
    tell(
        "the optimizer's step is hooked, so the fused step makes a whole gradient for the hook to "
        "see. That takes more time and memory.",
        once=True,
    )
    for shard in shards:
        pieces = [*shard.grads, shard.master.numel() - sum(map(size_of, shard.grads))]
        shard.master.grad = joined(pieces, shard.master).view_as(shard.master).mul_(grad_scale)

    def step(optimizer: Any) -> None:
        for group, master, _, _ in shards:
            if master.grad is not None:
                partition = Partition(master, [master.grad.contiguous()], 1.0, None)
                RULES[type(optimizer)](optimizer, group, partition)

    if _has_new_step(optimizer):
        prepare_own_step(optimizer)
        optimizer.step()
    else:
        Optimizer.profile_hook_step(step)(optimizer)
    for shard in shards:
        shard.master.grad = None
        shard.weight.data.copy_(shard.master)


def is_watched(optimizer: Any) -> bool:
    """Whether the script's own code runs within the optimizer's step."""
    return _has_hooks(optimizer) or _has_new_step(optimizer)


def _has_hooks(optimizer: Any) -> bool:
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or any(map(_reads_gradients, torch_optimizer._global_optimizer_pre_hooks.values()))
        or torch_optimizer._global_optimizer_post_hooks
    )


def _reads_gradients(hook: Any) -> bool:
    return not getattr(hook, "__module__", "").startswith("ds_xpu.")


def _has_new_step(optimizer: Any) -> bool:
    """Whether anything but one of torch's schedulers has assigned to `optimizer.step`."""
    step = vars(optimizer).get("step")
    if step is None:
        return False
    by_scheduler = hasattr(step, "_wrapped_by_lr_sched")
    return not (by_scheduler and getattr(step, "__wrapped__", None) is type(optimizer).step)


def _dense(grads: Sequence[Tensor | int], master: Tensor) -> list[Tensor | int]:
    """The pieces as the kernel takes them. Nearly always they are so already."""
    dtypes = {grad.dtype for grad in grads if not isinstance(grad, int)}
    if len(dtypes) > 1 or (torch.float16 in dtypes and master.dtype == torch.bfloat16):
        grads = [grad if isinstance(grad, int) else grad.float() for grad in grads]
    return [grad if isinstance(grad, int) else grad.contiguous() for grad in grads]
