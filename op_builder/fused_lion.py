"""The op module behind DeepSpeed's FusedLion."""

from collections.abc import Sequence

from torch import Tensor

from ds_xpu.ops import lion_step


def multi_tensor_lion(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Sequence[Sequence[Tensor]],
    lr: float,
    beta1: float,
    beta2: float,
    step: int,
    weight_decay: float,
) -> None:
    grads, params, exp_avgs = tensor_lists
    lion_step(params, grads, exp_avgs, lr=lr, betas=(beta1, beta2), weight_decay=weight_decay)
