"""The op module behind DeepSpeed's FusedLamb."""

from torch import Tensor

from ds_xpu.ops import lamb_step


def lamb(
    param: Tensor,
    param_copy: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    grad: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    max_coeff: float,
    min_coeff: float,
    eps: float,
    grad_scale: float,
    step: int,
    mode: int,
    bias_correction: int,
    weight_decay: float,
) -> Tensor:
    return lamb_step(
        param,
        grad,
        exp_avg,
        exp_avg_sq,
        lr=lr,
        betas=(beta1, beta2),
        eps=eps,
        step=step,
        weight_decay=weight_decay,
        ratio_bounds=(min_coeff, max_coeff),
        grad_scale=float(grad_scale),
        eps_inside_sqrt=mode == 0,
        bias_correction=bool(bias_correction),
        param_copy=param_copy if param_copy.numel() else None,
    )
