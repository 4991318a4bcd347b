"""Adam and AdamW on a ZeRO partition: unscale, update and write the weights, in one pass."""

from functools import partial

from torch import Tensor

from ds_xpu.csrc.kernels.adam_update import AdamFactors
from ds_xpu.csrc.kernels.partition_adam import Arguments, State
from ds_xpu.ops.dispatch import run
from ds_xpu.ops.factors import adam_factors
from ds_xpu.ops.fallback import partition as fallback
from ds_xpu.ops.library import off_dispatcher
from ds_xpu.ops.partition import CheckedPartition, Partition


@off_dispatcher
def partition_adam_step(
    partition: Partition,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    *,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    step: int,
    weight_decay: float = 0.0,
    decoupled: bool = True,
    bias_correction: bool = True,
    rounding_seed: int = 0,
) -> None:
    factors = adam_factors(lr, betas, eps, step, weight_decay, decoupled, bias_correction)
    update(partition, exp_avg, exp_avg_sq, factors, rounding_seed % 2**64)


def update(
    partition: Partition, exp_avg: Tensor, exp_avg_sq: Tensor, factors: AdamFactors, seed: int
) -> None:
    checked = CheckedPartition(partition, exp_avg=exp_avg, exp_avg_sq=exp_avg_sq)
    state = State(param=checked.master, exp_avg=exp_avg, exp_avg_sq=exp_avg_sq, seed=seed)
    run(
        lambda: checked.launch("partition_adam", partial(Arguments, state=state, factors=factors)),
        lambda: fallback.adam(checked, exp_avg, exp_avg_sq, factors, seed),
    )
    checked.mark_written()
