"""The least kernel that makes Triton build its launcher."""

import torch
import triton
import triton.language as tl


@triton.jit
def _write_seven(target: tl.tensor) -> None:
    tl.store(target, 7.0)


def writes_rightly(device: str) -> bool:
    target = torch.zeros(1, device=device)
    _write_seven[(1,)](target)
    return target.item() == 7
