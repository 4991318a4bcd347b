"""The fused step of the two wrappers that serve ZeRO-0, in bf16 as well as fp16.

FP16_Optimizer has a flat master for each group, and takes only DeepSpeed's Adam.
FP16_UnfusedOptimizer has a master for each parameter, and takes the rest.
"""

import math
from typing import Any

from deepspeed.runtime.fp16.fused_optimizer import BASIC_STEP_TIMER, COMPUTE_NORM_TIMER
from deepspeed.utils.timer import NoopTimer
from torch import Tensor

from ds_xpu.patches.fused_step.norm import grad_scale
from ds_xpu.patches.fused_step.replicated import model_parallel_group, read_replicated
from ds_xpu.patches.fused_step.timers import timed
from ds_xpu.patches.fused_step.update import Shard, update


def step_flat(wrapper: Any, closure: object = None) -> bool:
    timers, scaling = wrapper.timers or NoopTimer(), wrapper.loss_scale_config
    with timed(timers, COMPUTE_NORM_TIMER):
        norm = _scaled_norm(wrapper)
    if norm == math.inf:
        return wrapper._skip_invalid_grad_norm()
    wrapper.overflow = False
    if scaling.use_grad_scaling:
        wrapper._update_scale(False)
    wrapper._global_grad_norm = norm / scaling.cur_scale

    groups = wrapper.optimizer.param_groups
    grads = [list(map(_grad, params)) for params in wrapper.fp16_groups]
    shards = list(map(Shard, groups, wrapper.fp32_groups_flat, grads, wrapper.fp16_groups_flat))
    with timed(timers, BASIC_STEP_TIMER):
        update(wrapper.optimizer, shards, grad_scale(norm, scaling.cur_scale, wrapper.clip_grad))
        for params, flat in zip(wrapper.fp16_groups, wrapper.fp16_groups_flat, strict=True):
            _update_strays(params, flat)
    wrapper.zero_grad()
    timers.log([COMPUTE_NORM_TIMER, BASIC_STEP_TIMER])
    return False


def step_each(wrapper: Any, closure: object = None) -> bool:
    norm = _scaled_norm(wrapper)
    if norm == math.inf:
        return wrapper._skip_invalid_grad_norm()
    wrapper.overflow = False
    wrapper._global_grad_norm = norm  # this wrapper reports it scaled
    wrapper._update_scale(False)

    groups = wrapper.optimizer.param_groups
    shards = [
        Shard(group, master, [_grad(param)], param.data)
        for group, *members in zip(groups, wrapper.fp32_groups, wrapper.fp16_groups, strict=True)
        for master, param in zip(*members, strict=True)
    ]
    scale = grad_scale(norm, wrapper.loss_scale_config.cur_scale, wrapper.clip_grad)
    update(wrapper.optimizer, shards, scale)
    return False


def _scaled_norm(wrapper: Any) -> float:
    """inf if the step is to be skipped."""
    engine = wrapper.overflow_checker.deepspeed
    # Averaging has spread any overflow among the replicas, unless some gradients were left out.
    spread = wrapper.mpu is None and engine.enable_backward_allreduce and not engine.has_moe_layers
    scope = None if spread else (engine.data_parallel_group, model_parallel_group(wrapper.mpu))
    grads = [[param.grad for param in params] for params in wrapper.fp16_groups]
    reading = read_replicated(wrapper, wrapper.fp16_groups, grads, scope)
    return math.inf if reading.overflow else reading.norm


def _grad(param: Tensor) -> Tensor | int:
    return param.numel() if param.grad is None else param.grad


def _update_strays(params: list[Tensor], flat: Tensor) -> None:
    """A script may have moved a parameter out of the flat weights, as `module.to` can."""
    start, address = 0, flat.data_ptr()
    for param in params:
        if param.data_ptr() != address + start * flat.itemsize:
            param.data.copy_(flat[start : start + param.numel()].view(param.shape))
        start += param.numel()
