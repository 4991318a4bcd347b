"""Adam with 8-bit moments on a ZeRO partition, in one pass."""

from functools import partial

from torch import Tensor

from ds_xpu.csrc.kernels.adam_update import AdamFactors
from ds_xpu.csrc.kernels.partition_adam8bit import Arguments, State
from ds_xpu.ops.block_moments import check_codes, check_scales
from ds_xpu.ops.dispatch import run
from ds_xpu.ops.fallback import partition as fallback
from ds_xpu.ops.partition import CheckedPartition, Partition

# By the master's element size. Two packs of fp32 go with one of codes, and bf16 is bound by
# arithmetic, which long chunks spare.
_PACKS_PER_ITEM = {4: 2, 2: 16}


def update(
    partition: Partition, codes: Tensor, scales: Tensor, factors: AdamFactors, seed: int
) -> None:
    checked = CheckedPartition(partition)
    check_codes("moment_codes", codes, checked.master)
    check_scales("moment_scales", scales, checked.master)
    state = State(param=checked.master, moment_code=codes, moment_scale=scales, seed=seed)
    arguments = partial(Arguments, state=state, factors=factors)
    run(
        lambda: checked.launch("partition_adam8bit", arguments, _PACKS_PER_ITEM),
        lambda: fallback.adam8bit(checked, codes, scales, factors, seed),
    )
    checked.mark_written()
