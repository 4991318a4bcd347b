"""The numbers that an optimizer step applies, folded on the host in double precision.

Each tuple is the tail of a kernel's argument struct, field for field.
"""

from typing import NamedTuple


class AdamFactors(NamedTuple):
    beta1: float
    one_minus_beta1: float
    beta2: float
    one_minus_beta2: float
    step_size: float
    inverse_root_c2: float
    eps: float
    l2_decay: float
    lr_times_decay: float
    step: int


class LionFactors(NamedTuple):
    beta1: float
    one_minus_beta1: float
    beta2: float
    one_minus_beta2: float
    lr: float
    lr_times_decay: float


class LambFactors(NamedTuple):
    beta1: float
    one_minus_beta1: float
    beta2: float
    one_minus_beta2: float
    eps_inside: float
    eps_outside: float
    decay: float
    inverse_grad_scale: float
    step_size: float
    min_ratio: float
    max_ratio: float


def blend_weights(betas: tuple[float, float]) -> tuple[float, float, float, float]:
    beta1, beta2 = betas
    if not (0 <= beta1 < 1 and 0 <= beta2 < 1):
        raise ValueError(f"betas must be at least 0 and below 1, not {betas}")
    return beta1, 1 - beta1, beta2, 1 - beta2


def bias_corrections(betas: tuple[float, float], step: int, wanted: bool) -> tuple[float, float]:
    if not step >= 1:
        raise ValueError(f"step counts from 1, but is {step}")
    return (1 - betas[0] ** step, 1 - betas[1] ** step) if wanted else (1.0, 1.0)
