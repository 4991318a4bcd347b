"""The numbers that an optimizer step applies, checked and folded in double precision."""

from collections.abc import Sequence

from ds_xpu.csrc.kernels.adam_update import AdamFactors
from ds_xpu.csrc.kernels.lion_update import LionFactors


def adam_factors(
    lr: float,
    betas: Sequence[float],
    eps: float,
    step: int,
    weight_decay: float,
    decoupled: bool = True,
    bias_correction: bool = True,
) -> AdamFactors:
    weights = blend_weights(betas)
    c1, c2 = bias_corrections(betas, step, bias_correction)
    return AdamFactors(
        **weights,
        step_size=lr / c1,
        inverse_root_c2=c2**-0.5,
        eps=eps,
        l2_decay=0.0 if decoupled else weight_decay,
        lr_times_decay=lr * weight_decay if decoupled else 0.0,
        step=int(step) % 2**32,
    )


def lion_factors(lr: float, betas: Sequence[float], weight_decay: float) -> LionFactors:
    return LionFactors(**blend_weights(betas), lr=lr, lr_times_decay=lr * weight_decay)


def blend_weights(betas: Sequence[float]) -> dict[str, float]:
    beta1, beta2 = betas
    if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
        raise ValueError(f"betas must be at least 0 and below 1, not {betas}")
    return {
        "beta1": beta1,
        "one_minus_beta1": 1 - beta1,
        "beta2": beta2,
        "one_minus_beta2": 1 - beta2,
    }


def bias_corrections(betas: Sequence[float], step: int, wanted: bool) -> tuple[float, float]:
    if not step >= 1:
        raise ValueError(f"step counts from 1, but is {step}")
    return (1 - betas[0] ** step, 1 - betas[1] ** step) if wanted else (1.0, 1.0)
