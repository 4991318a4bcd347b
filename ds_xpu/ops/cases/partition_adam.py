from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ds_xpu.ops.cases import Case, Spread, varied
from ds_xpu.ops.cases.partition import partition_cases
from ds_xpu.ops.partition import Partition
from ds_xpu.ops.partition_adam import partition_adam_step


def cases() -> Iterator[Case]:
    return partition_cases("partition_adam", _adam, varied(5, torch.float32))


def _adam(dtype: torch.dtype, spread: Spread) -> tuple[list[Tensor], Callable[[Partition], None]]:
    m, v = spread(varied(7, dtype)), spread(varied(11, dtype).abs() + 1)
    return [m, v], lambda partition: partition_adam_step(
        partition, m, v, lr=0.25, betas=(0.6, 0.7), eps=1e-8, step=3, weight_decay=0.5
    )
