from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ds_xpu.ops.cases import Case, Spread, varied
from ds_xpu.ops.cases.lion import BETAS
from ds_xpu.ops.cases.partition import partition_cases
from ds_xpu.ops.partition import Partition
from ds_xpu.ops.partition_lion import partition_lion_step


def cases() -> Iterator[Case]:
    return partition_cases("partition_lion", _lion, varied(5, torch.float32))


def _lion(dtype: torch.dtype, spread: Spread) -> tuple[list[Tensor], Callable[[Partition], None]]:
    m = spread(varied(7, dtype))
    return [m], lambda partition: partition_lion_step(
        partition, m, lr=0.25, betas=BETAS, weight_decay=0.5
    )
