"""The first pass for the wrappers in which every data-parallel rank holds whole gradients."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from deepspeed.moe.utils import is_moe_param_group
from deepspeed.utils import bwc, groups
from torch import Tensor

from ds_xpu.zero.step.norm import GradientNorm, is_copy, read_gradients
from ds_xpu.zero.step.readback import Scope


def read_replicated(
    wrapper: Any,
    params: Sequence[Sequence[Tensor]],
    grads: Sequence[Sequence[Tensor | None]],
    overflow_scope: Scope | None = None,
) -> GradientNorm:
    """`params` and `grads` have a list for each of the optimizer's groups."""
    engine, optimizer, mpu = wrapper.engine, wrapper.optimizer, wrapper.engine.mpu
    rank = bwc.bwc_tensor_model_parallel_rank(mpu)
    shared_scope = (model_parallel_group(mpu),)
    counted: dict[Scope, list[Tensor]] = defaultdict(list, {shared_scope: []})
    copies: list[Tensor] = []
    for group, *members in zip(optimizer.param_groups, params, grads, strict=True):
        experts = engine.has_moe_layers and is_moe_param_group(group)
        ours = counted[_expert_scope(mpu, group["name"]) if experts else shared_scope]
        for param, grad in zip(*members, strict=True):
            if grad is not None:
                (copies if is_copy(param, 0 if experts else rank) else ours).append(grad)
    return read_gradients(wrapper.readback, counted, copies, overflow_scope)


def model_parallel_group(mpu: Any) -> Any:
    return None if mpu is None else mpu.get_model_parallel_group()


def _expert_scope(mpu: Any, name: str) -> Scope:
    if groups._get_expert_model_parallel_world_size() > 1:
        slices = model_parallel_group(mpu)
    elif bwc.bwc_pipeline_parallel_world_size(mpu) > 1:
        slices = bwc.bwc_pipeline_parallel_group(mpu)
    else:
        slices = None
    return slices, groups._get_expert_parallel_group(name)
