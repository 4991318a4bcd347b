"""The op module behind DeepSpeedTransformerLayer: a BERT layer on torch's ops.

DeepSpeed calls it from an autograd function of its own, where no graph is recorded. So `backward`
runs the layer again, and only the input is kept in between, whatever the config's memory options.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class _Layer(NamedTuple):
    heads: int
    attention_dropout: float
    hidden_dropout: float
    eps: float
    norm_first: bool


class _Weights(NamedTuple):
    qkv: Tensor
    qkv_bias: Tensor
    projection: Tensor
    projection_bias: Tensor
    middle_norm: Tensor
    middle_norm_bias: Tensor
    up: Tensor
    up_bias: Tensor
    down: Tensor
    down_bias: Tensor
    outer_norm: Tensor  # the first step of a norm-first layer, else the last
    outer_norm_bias: Tensor


class _Replay(NamedTuple):
    """What makes the second run equal to the first."""

    layer: _Layer
    input: Tensor
    random_state: Tensor
    autocast: bool
    autocast_dtype: torch.dtype


_WEIGHT_COUNT = len(_Weights._fields)
_SAVED_COUNT = 16  # activations that DeepSpeed takes from `forward` and hands to `backward`
_layers: dict[int, _Layer] = {}


def create_transformer_layer(
    layer_id: int,
    batch_size: int,
    hidden_size: int,
    heads: int,
    intermediate_size: int,
    attention_dropout: float,
    hidden_dropout: float,
    eps: float,
    seed: int,
    norm_first: bool,
    *speed_and_memory_options: bool,
) -> None:
    if heads < 1 or hidden_size % heads:
        raise ValueError(f"hidden_size={hidden_size} does not split into heads={heads}")
    # The config's ratios are -1 unless given.
    dropouts = max(attention_dropout, 0.0), max(hidden_dropout, 0.0)
    _layers[layer_id] = _Layer(heads, *dropouts, eps, norm_first)


def forward(layer_id: int, x: Tensor, mask: Tensor | None, *rest: Any) -> list[Any]:
    weights, training = _Weights(*rest[:_WEIGHT_COUNT]), rest[_WEIGHT_COUNT]
    layer, kind = _layers[layer_id], x.device.type
    if not training:
        layer = layer._replace(attention_dropout=0.0, hidden_dropout=0.0)
    autocast = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
    # Detached, as DeepSpeed's autograd node holds this and must not hold its own inputs' graph.
    replay = _Replay(layer, x.detach(), _random_state(x.device), *autocast)
    # The options decide which of the saved activations come back, so each of them is the replay.
    return [_run(layer, x, mask, weights), *[replay] * _SAVED_COUNT]


def backward(layer_id: int, output_grad: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    replay = next(saved for saved in rest if isinstance(saved, _Replay))
    mask, *weights = rest[-_WEIGHT_COUNT - 1 :]
    x, *weights = leaves = [leaf.detach().requires_grad_() for leaf in (replay.input, *weights)]
    random_state = _random_state(x.device)
    _set_random_state(x.device, replay.random_state)
    try:
        with (
            torch.enable_grad(),
            torch.autocast(x.device.type, replay.autocast_dtype, replay.autocast),
        ):
            output = _run(replay.layer, x, mask, _Weights(*weights))
    finally:
        _set_random_state(x.device, random_state)
    return torch.autograd.grad(output, leaves, output_grad)


create_transformer_layer_fp32 = create_transformer_layer_fp16 = create_transformer_layer
forward_fp32 = forward_fp16 = forward
backward_fp32 = backward_fp16 = backward


def _run(layer: _Layer, x: Tensor, mask: Tensor | None, w: _Weights) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        packed = F.linear(x, w.qkv, w.qkv_bias).unflatten(-1, (3, layer.heads, -1))
        q, k, v = packed.permute(2, 0, 3, 1, 4)
        bias = None if mask is None else mask.to(q.dtype)
        context = F.scaled_dot_product_attention(q, k, v, bias, layer.attention_dropout)
        projected = F.linear(context.transpose(1, 2).flatten(2), w.projection, w.projection_bias)
        return F.dropout(projected, layer.hidden_dropout)

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.gelu(F.linear(x, w.up, w.up_bias), approximate="tanh")
        return F.dropout(F.linear(hidden, w.down, w.down_bias), layer.hidden_dropout)

    def middle_norm(x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], w.middle_norm, w.middle_norm_bias, layer.eps)

    def outer_norm(x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], w.outer_norm, w.outer_norm_bias, layer.eps)

    if layer.norm_first:
        x = x + attend(outer_norm(x))
        return x + feed_forward(middle_norm(x))
    x = middle_norm(x + attend(x))
    return outer_norm(x + feed_forward(x))


def _random_state(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


def _set_random_state(device: torch.device, state: Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)
