"""The op module behind DeepSpeed's FusedAdam."""

from collections.abc import Sequence

from torch import Tensor

from ds_xpu.ops import adam_step


def multi_tensor_adam(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Sequence[Sequence[Tensor]],
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    mode: int,
    bias_correction: int,
    weight_decay: float,
) -> None:
    grads, params, exp_avgs, exp_avg_sqs = tensor_lists
    adam_step(
        params,
        grads,
        exp_avgs,
        exp_avg_sqs,
        lr=lr,
        betas=(beta1, beta2),
        eps=eps,
        step=step,
        weight_decay=weight_decay,
        decoupled=bool(mode),
        bias_correction=bool(bias_correction),
    )
