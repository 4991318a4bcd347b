"""Argument checks that the ops share. A kernel trusts its pointers, so these come first."""

from collections.abc import Collection

import torch

from ds_xpu.runtime.queues import OPENERS

# The float types that kernels are built for, by their suffix in a kernel's name.
FLOAT_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


def check_tensor(
    name: str,
    tensor: torch.Tensor,
    dtypes: Collection[torch.dtype],
    device: torch.device | None = None,
) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} is {tensor.dtype}, but must be {' or '.join(map(str, dtypes))}")
    if device is None and tensor.device.type not in OPENERS:
        raise ValueError(f"{name} is on {tensor.device}, but the kernels run on xpu and cpu")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, but the other tensors are on {device}")
    if tensor.layout != torch.strided:
        raise ValueError(f"{name} is {tensor.layout}, but must be dense")


def check_has_memory(name: str, tensor: torch.Tensor) -> None:
    """Apart from `check_tensor`, which tensors that are only being traced must pass too."""
    if not tensor.data_ptr() and tensor.numel():
        raise ValueError(f"{name} has no memory of its own: pass the plain local tensor")


def check_plain(
    name: str,
    tensor: torch.Tensor,
    dtypes: Collection[torch.dtype],
    device: torch.device | None = None,
) -> None:
    """For a tensor that a kernel takes by its address alone."""
    check_tensor(name, tensor, dtypes, device)
    check_has_memory(name, tensor)
    if not tensor.is_contiguous() or tensor.is_neg():
        raise ValueError(f"{name} must be contiguous, and not a negated view")


def readable(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """The tensor's values, laid out in order."""
    check_has_memory(name, tensor)
    return tensor.contiguous()


def check_count(name: str, value: int) -> None:
    if not isinstance(value, int | torch.SymInt) or value < 1:
        raise ValueError(f"{name} must be a whole number from 1 up, not {value!r}")


def pairs_with(tensor: torch.Tensor, param: torch.Tensor) -> bool:
    """Kernels pair elements by their place in memory, so the layouts must be gapless and equal."""
    if tensor.is_contiguous() and param.is_contiguous():
        return True
    slowest_first = sorted(range(param.dim()), key=param.stride, reverse=True)
    return tensor.shape == param.shape and tensor.permute(slowest_first).is_contiguous()


def check_pairs_with(name: str, tensor: torch.Tensor, param: torch.Tensor) -> None:
    if tensor.numel() != param.numel():
        raise ValueError(f"{name} has {tensor.numel()} elements, but its parameter {param.numel()}")
    if not pairs_with(tensor, param):
        order = f" and in the order of its parameter, whose strides are {param.stride()}"
        raise ValueError(
            f"{name} has strides {tensor.stride()}, but must lie in memory without gaps"
            f"{'' if tensor is param else order}"
        )
