"""Lion on a ZeRO partition: unscale, update and write the weights, in one pass."""

from functools import partial

from torch import Tensor

from ds_xpu.csrc.kernels.partition_lion import Arguments, State
from ds_xpu.ops.dispatch import run
from ds_xpu.ops.factors import lion_factors
from ds_xpu.ops.fallback import partition as fallback
from ds_xpu.ops.library import off_dispatcher
from ds_xpu.ops.partition import CheckedPartition, Partition


@off_dispatcher
def partition_lion_step(
    partition: Partition,
    exp_avg: Tensor,
    *,
    lr: float,
    betas: tuple[float, float],
    weight_decay: float = 0.0,
    step: int = 1,
    rounding_seed: int = 0,
) -> None:
    """`step` and `rounding_seed` choose the noise that rounds a bf16 master."""
    factors = lion_factors(lr, betas, weight_decay)
    checked = CheckedPartition(partition, exp_avg=exp_avg)
    seed, step = rounding_seed % 2**64, int(step) % 2**32
    state = State(param=checked.master, exp_avg=exp_avg, seed=seed)
    arguments = partial(Arguments, state=state, factors=factors, step=step)
    run(
        lambda: checked.launch("partition_lion", arguments),
        lambda: fallback.lion(checked, exp_avg, factors, seed, step),
    )
    checked.mark_written()
