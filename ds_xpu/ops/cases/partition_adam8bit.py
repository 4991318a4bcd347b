from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ds_xpu.ops.cases import Case, Spread
from ds_xpu.ops.cases.adam8bit import FACTORS, gradients, moments
from ds_xpu.ops.cases.partition import partition_cases
from ds_xpu.ops.partition import Partition
from ds_xpu.ops.partition_adam8bit import update


def cases() -> Iterator[Case]:
    return partition_cases("partition_adam8bit", _adam, gradients())


def _adam(_: torch.dtype, spread: Spread) -> tuple[list[Tensor], Callable[[Partition], None]]:
    codes, scales = moments(spread)
    return [codes, scales], lambda partition: update(partition, codes, scales, FACTORS, seed=1)
