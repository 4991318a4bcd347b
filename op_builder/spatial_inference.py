"""The op module behind `nhwc_bias_add`, on torch's ops."""

from torch import Tensor


def nhwc_bias_add(activation: Tensor, bias: Tensor) -> Tensor:
    return activation + _by_channel(bias, activation)


def nhwc_bias_add_add(activation: Tensor, bias: Tensor, other: Tensor) -> Tensor:
    return nhwc_bias_add(activation, bias).add_(other)


def nhwc_bias_add_bias_add(
    activation: Tensor, bias: Tensor, other: Tensor, other_bias: Tensor
) -> Tensor:
    return nhwc_bias_add_add(activation, bias, other).add_(_by_channel(other_bias, other))


def _by_channel(bias: Tensor, activation: Tensor) -> Tensor:
    """An image is [batch, channels, height, width] in any memory format; else channels are last."""
    is_image = activation.dim() == 4
    channels = activation.size(1 if is_image else -1)
    if bias.numel() != channels:
        raise ValueError(f"a bias of {bias.numel()} elements does not fit {channels} channels")
    return bias.reshape(-1, 1, 1) if is_image else bias.flatten()
