"""Teaches `zero.Init`, `GatheredParameters` and checkpoints about encoded partitions."""

import inspect
from functools import wraps
from typing import Any

import torch
from deepspeed import DeepSpeedEngine
from deepspeed import comm as dist
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.zero.partition_parameters import Init, ZeroParamStatus, free_param
from torch import Tensor

from ds_xpu.zero import offloads_to, stock_step_asked_for
from ds_xpu.zero.frozen import codes
from ds_xpu.zero.frozen.placement import Placement, is_served
from ds_xpu.zero.step.norm import current_device


def install() -> None:
    """Each of ours gets the stock method as its first argument."""
    for owner, name, ours in (
        (Init, "__init__", _start),
        (Init, "_post_init_method", _after_module),
        (Init, "_partition_param", _partition),
        (Init, "_all_gather", _gather),
        (DeepSpeedEngine, "_get_param_fragment_func", _fragment),
        (DeepSpeedEngine, "_restore_frozen_param_fragment", _restore),
    ):
        setattr(owner, name, _around(getattr(owner, name), ours))


def _around(stock: Any, ours: Any) -> Any:
    return wraps(stock)(lambda *args, **kwargs: ours(stock, *args, **kwargs))


def _start(stock: Any, init: Any, *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(stock).bind(init, *args, **kwargs).arguments
    init.ds_xpu_placement, is_offloaded = None, False
    if source := given.get("config") or given.get("config_dict_or_path"):
        config = DeepSpeedConfig(source, given.get("mpu"))
        init.ds_xpu_placement = Placement(config) if is_served(config) else None
        is_offloaded = offloads_to(config.zero_config.offload_param) == "cpu"
    stock(init, *args, **kwargs)
    if is_offloaded and not stock_step_asked_for():
        init.pin_memory = False  # the wrapper pins each weight, and torch would keep its own copy


def _after_module(stock: Any, init: Any, module: Any) -> None:
    placement = init.ds_xpu_placement
    for param in module.parameters(recurse=False) if placement else ():
        if placement.suits(param) and not hasattr(param, "ds_id"):
            # A script may yet resize the delicate ones, or train a copy of them.
            if placement.is_delicate(module, param) or not placement.section.frozen_base:
                param.ds_xpu_may_wait = param.requires_grad
            else:
                param.requires_grad, param.ds_xpu_format = False, placement.section.frozen_base
    stock(init, module)


def _partition(
    stock: Any,
    init: Any,
    param: Any,
    buffer: Any = None,
    has_been_updated: bool = False,
    **more: Any,
) -> None:
    placement, is_whole = init.ds_xpu_placement, param.ds_status is ZeroParamStatus.AVAILABLE
    if is_whole and has_been_updated and codes.packed_of(param) is not None:
        codes.rewrite(param, _own_part(init, param))
        return free_param(param)
    if placement:
        init.quantized_nontrainable_weights = False
        if is_whole and param.ds_tensor is None and placement.suits(param):
            values, param.ds_numel_aligned = _own_part(init, param), init._aligned_size(param)
            kind = getattr(param, "ds_xpu_format", "int8")
            if not param.requires_grad and placement.keep_as_codes(param, values, kind):
                return free_param(param)
            if has_been_updated := vars(param).pop("ds_xpu_may_wait", False):
                placement.let_wait(param, len(values))
    stock(init, param, buffer, has_been_updated, **more)


def _own_part(init: Any, param: Any) -> Tensor:
    size = init._aligned_size(param) // init._partition_world_size(param)
    ours = param.data.reshape(-1)[size * init._partition_rank(param) :][:size]
    return torch.nn.functional.pad(ours, (0, size - len(ours))) if len(ours) < size else ours


def _gather(stock: Any, init: Any, params: list[Any], async_op: bool = False, **more: Any) -> Any:
    for param in params:
        packed = codes.packed_of(param)
        if packed is not None and param.ds_status is ZeroParamStatus.NOT_AVAILABLE:
            ranks, packed = init._partition_world_size(param), packed.to(current_device())
            everyone = packed.new_empty(ranks, len(packed))
            dist.all_gather_into_tensor(
                everyone.view(-1), packed, init.get_partition_dp_group(param)
            )
            rows = packed.new_empty(ranks, param.partition_numel(), dtype=param.dtype)
            for row, theirs in zip(rows, everyone, strict=True):
                codes.decode_into(row, theirs, codes.format_of(param))
            param.data = rows.view(-1)[: param.ds_numel].view(param.ds_shape)
            param.ds_status = ZeroParamStatus.AVAILABLE
    return stock(init, params, async_op, **more)


def _fragment(stock: Any, engine: Any, param: Any) -> Tensor:
    if codes.packed_of(param) is None:
        return stock(engine, param)
    return codes.decoded(param, current_device()).cpu()


def _restore(stock: Any, engine: Any, param: Any, saved: Tensor) -> None:
    if codes.packed_of(param) is None:
        return stock(engine, param, saved)
    # DeepSpeed's own class saves codes without their scales, so those come from the loaded base.
    if saved.is_floating_point():
        codes.rewrite(param, saved.to(current_device(), param.dtype))
