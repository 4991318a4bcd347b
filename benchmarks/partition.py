"""The two kernels of the fused ZeRO step, on a flat master whose gradient lies in 146 pieces."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from benchmarks.case import OURS, Case
from ds_xpu.ops.optimizers.partition import Partition
from ds_xpu.ops.optimizers.square_sums import norm_of, square_sums
from ds_xpu.optim import AdamW, AdamW8bit

_PIECES = 146  # as many as the 1.24B Llama has tensors
_LR = 0.05
_CHECKED_ELEMENTS = 2**20


def _case(
    name: str,
    optimizer_class: type[AdamW],
    dtype: torch.dtype,
    bytes_per_element: int,
    elements: int,
    device: torch.device,
) -> Case:
    master = torch.zeros(elements, dtype=dtype, device=device)
    weight = None if dtype == torch.bfloat16 else master.bfloat16()
    gradient = torch.empty_like(master, dtype=torch.bfloat16).uniform_(-1, 1)
    pieces = [piece.clone() for piece in gradient.split(elements // _PIECES // 64 * 64 + 64)]
    partition = Partition(master, pieces, 0.5, weight)
    optimizer = optimizer_class([master], lr=_LR, weight_decay=0)

    def both_passes() -> torch.Tensor:
        sums = square_sums(pieces, device)
        optimizer.step_partition(optimizer.param_groups[0], partition)
        return sums

    def check() -> None:
        norm = norm_of(both_passes().tolist())
        exact = torch.stack([piece.float().square().sum() for piece in pieces]).sum().sqrt()
        torch.testing.assert_close(norm, exact.item(), rtol=1e-4, atol=0)
        sample = slice(None, None, elements // _CHECKED_ELEMENTS | 1)
        g = gradient[sample].float() * partition.grad_scale
        stepped = (master if weight is None else weight)[sample].float()
        torch.testing.assert_close(stepped, -_LR * g / (g.abs() + 1e-8), rtol=0.01, atol=0)

    return Case(name, bytes_per_element * elements, {OURS: both_passes}, check)


def cases(device: torch.device, elements: int) -> Iterator[tuple[str, Callable[[str], Case]]]:
    for name, optimizer_class, dtype, bytes_per_element in [
        ("partition_adam fp32", AdamW, torch.float32, 30),
        ("partition_adam bf16", AdamW, torch.bfloat16, 16),
        ("partition_adam8bit fp32", AdamW8bit, torch.float32, 18),
        ("partition_adam8bit bf16", AdamW8bit, torch.bfloat16, 12),
    ]:
        yield (
            name,
            partial(
                _case,
                optimizer_class=optimizer_class,
                dtype=dtype,
                bytes_per_element=bytes_per_element,
                elements=elements,
                device=device,
            ),
        )
