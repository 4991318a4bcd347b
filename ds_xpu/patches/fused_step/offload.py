"""With offload, DeepSpeed takes each gradient's norm from an fp64 copy. This reads it in place."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer
from torch import Tensor

from ds_xpu.ops.square_sums import norm_of, square_sums


def spare_fp64_copies(zero: Any) -> None:
    if type(zero) is DeepSpeedZeroOptimizer and zero.cpu_offload:
        zero.set_norm_for_param_grad_in_gpu = partial(_note_sums, zero)
    elif type(zero) is DeepSpeedZeroOptimizer_Stage3 and zero.offload_optimizer:
        zero._constant_buffered_norm2 = partial(_sums, zero._constant_buffered_norm2)
    else:
        return
    stock = zero.complete_grad_norm_calculation_for_cpu_offload
    zero.complete_grad_norm_calculation_for_cpu_offload = partial(_total, stock, zero)


def _note_sums(zero: Any, param: Tensor) -> None:
    key = zero.get_param_id(param)
    _, start, _, count = zero.grad_position[key]
    grad = zero.get_param_gradient_attribute(param)
    grad = param.grad if grad is None else grad
    assert grad is not None
    owned = grad.view(-1)[start : start + count]
    zero.norm_for_param_grads[key] = square_sums([owned], owned.device)


def _sums(stock: Callable[[Tensor], Tensor], grad: Tensor) -> Tensor:
    on_device = get_accelerator().on_accelerator(grad)
    return square_sums([grad], grad.device) if on_device else stock(grad)


def _total(stock: Callable[[list[Tensor]], Tensor], zero: Any, params: list[Tensor]) -> Tensor:
    """Turns the sums into the norms that DeepSpeed expects, with one wait for them all."""
    norms = zero.norm_for_param_grads
    if sums := {key: value for key, value in norms.items() if value.dim()}:
        for key, row in zip(sums, torch.stack(list(sums.values())).tolist(), strict=True):
            norms[key] = torch.tensor(norm_of(row), dtype=torch.float32, device="cpu")
    return stock(params)
