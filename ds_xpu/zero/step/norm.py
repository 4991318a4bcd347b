"""The first pass: the global norm and the overflow check, for one wait on the device."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.utils import is_model_parallel_parameter
from deepspeed.utils import log_dist
from torch import Tensor

from ds_xpu.ops.optimizers.square_sums import norm_of, square_sums
from ds_xpu.zero.step.readback import Readback, Scope

# DeepSpeed mostly keeps the norm's square in fp32, and skips a step at which that overflows.
FP32_NORM_LIMIT = math.sqrt(torch.finfo(torch.float32).max)


class GradientNorm(NamedTuple):
    norm: float  # still multiplied by the loss scale; inf where DeepSpeed calls it invalid
    overflow: bool  # some rank of the overflow scope has a gradient that is not finite


def read_gradients(
    readback: Readback,
    counted: Mapping[Scope, Sequence[Tensor]],
    copies: Sequence[Tensor] = (),
    overflow_scope: Scope | None = None,
    limit: float = FP32_NORM_LIMIT,
) -> GradientNorm:
    """`copies` are gradients that another rank counts in the norm. They can still overflow."""
    device = current_device()
    sums = {scope: square_sums(tensors, device) for scope, tensors in counted.items()}
    return read_sums(
        readback, sums, square_sums(copies, device) if copies else 0, overflow_scope, limit
    )


def read_sums(
    readback: Readback,
    sums: Mapping[Scope, Tensor],
    uncounted: Tensor | int = 0,
    overflow_scope: Scope | None = None,
    limit: float = FP32_NORM_LIMIT,
) -> GradientNorm:
    rows: list[list[float]] = []
    everything: list[list[float]] = []
    for scope, row in sums.items():
        readback.ask(row, rows.append, scope)
    if overflow_scope is not None:
        readback.ask(
            torch.stack(list(sums.values())).sum(0) + uncounted, everything.append, overflow_scope
        )
    readback.read()
    norm = math.hypot(*map(norm_of, rows))
    overflow = not all(math.isfinite(norm_of(row)) for row in everything)
    return GradientNorm(norm if norm < limit else math.inf, overflow)


def is_copy(param: Tensor, tensor_parallel_rank: int) -> bool:
    """Whether another pipeline stage or tensor-parallel rank counts this parameter's gradient."""
    tied = getattr(param, "ds_pipe_replicated", False)
    return tied or (tensor_parallel_rank > 0 and not is_model_parallel_parameter(param))


def grad_scale(norm: float, loss_scale: float, clip: float) -> float:
    """What unscales a gradient and clips it, by DeepSpeed's formula."""
    excess = (norm / loss_scale + 1e-6) / clip if clip > 0 else 1.0
    return 1 / (loss_scale * max(1.0, excess))


def as_tensor(norm: float, dtype: torch.dtype = torch.float32) -> Tensor:
    """Scripts expect the norm on the device. A fill puts it there without a copy's wait."""
    return torch.full((), norm, dtype=dtype, device=current_device())


def current_device() -> torch.device:
    return torch.device(get_accelerator().current_device_name())


def sums_to_norms(norms: dict[int, Tensor]) -> None:
    """For offload: turns `square_sums` into the norms that DeepSpeed expects, in one wait."""
    if sums := {key: value for key, value in norms.items() if value.dim()}:
        for key, row in zip(sums, torch.stack(list(sums.values())).tolist(), strict=True):
            norms[key] = torch.tensor(norm_of(row), dtype=torch.float32, device="cpu")


def say_skipped() -> None:
    """DeepSpeed's own line, which only its ZeRO wrappers log."""
    line = (
        "[deepspeed] OVERFLOW! Skipping step. Gradients are non-finite, weights were not updated."
    )
    log_dist(line, ranks=[0], level=logging.WARNING)
