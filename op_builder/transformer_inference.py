"""The op module behind kernel injection, on torch's ops.

DeepSpeed runs its own torch code for any function that is absent here, so these are only the ones
whose fallback is missing or wrong. Each serves every dtype.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ds_xpu.op_builder.inference_attention import hidden_keys, softmax_context

_FLASH_KEYS = 128  # the length to which cross-attention's keys are padded for flash attention


def linear_layer(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    add_bias: bool,
    for_flash_attention: bool,
    heads: int,
    transposed: bool,
    rope_theta: float,
) -> Tensor:
    y = _linear(x, weight, bias if add_bias else None, transposed)
    if not for_flash_attention:
        return y
    return _pad_heads(y.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4))


def mlp_gemm(
    x: Tensor,
    residual: Tensor,
    x_bias: Tensor | None,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor,
    gamma: Tensor,
    beta: Tensor,
    eps: float,
    norm_first: bool,
    after_attention: bool,
    up_scale: Tensor,
    down_scale: Tensor,
    int8: bool,
    activation_type: int,
    transposed: bool,
    *,
    activation: Callable[[Tensor], Tensor] | None = None,
) -> list[Tensor]:
    """`activation` is for a caller who knows better: DeepSpeed has one type for both GELUs."""
    from deepspeed.utils.types import ActivationFuncType

    if activation is None:
        if activation_type not in (ActivationFuncType.GELU, ActivationFuncType.ReLU):
            raise ValueError(f"mlp_gemm takes GELU or ReLU, not {activation_type!r}")
        activation = _gelu if activation_type == ActivationFuncType.GELU else F.relu
    # A parallel layer feeds its MLP the layer's own input, and not attention's output.
    if after_attention:
        residual = residual + (x if x_bias is None else x + x_bias)
    normed = F.layer_norm(residual, residual.shape[-1:], gamma, beta, eps)
    hidden = activation(_linear(normed, up, up_bias, transposed))
    return [_linear(hidden, down, None, transposed), normed]


def fused_gemm_gelu(
    x: Tensor,
    up: Tensor,
    up_scale: Tensor,
    up_bias: Tensor,
    down: Tensor,
    down_scale: Tensor,
    int8: bool,
    transposed: bool,
) -> Tensor:
    return _linear(_gelu(_linear(x, up, up_bias, transposed)), down, None, transposed)


def softmax(
    scores: Tensor,
    mask: Tensor,
    alibi: Tensor,
    causal: bool,
    recompute: bool,
    local_attention: bool,
    window_size: int,
    *rest: Any,
) -> Tensor:
    """DeepSpeed's fallback, with the window that it leaves out."""
    from deepspeed.ops.transformer.inference.op_binding import SoftmaxOp

    if local_attention:
        hidden = hidden_keys(scores.size(-2), scores.size(-1), False, window_size, scores.device)
        scores = scores.masked_fill(hidden, -torch.inf)
    return SoftmaxOp.softmax_fallback(scores, mask, alibi, causal, recompute, False, 0, *rest)


def bias_residual(x: Tensor, residual: Tensor, bias: Tensor) -> Tensor:
    # For no bias, DeepSpeed passes one uninitialised element.
    return x + residual + bias if bias.numel() > 1 else x + residual


def einsum_sec_sm_ecm(routes: Tensor, tokens: Tensor) -> Tensor:
    return torch.einsum("sec,sm->ecm", routes, tokens)


def pad_transform_fp16(q: Tensor, k: Tensor, v: Tensor, heads: int, pad: bool) -> list[Tensor]:
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    if not pad:
        return [q, k, v]
    if k.size(2) > _FLASH_KEYS:
        raise ValueError(f"{k.size(2)} keys cannot be padded to {_FLASH_KEYS}")
    k, v = (F.pad(x, (0, 0, 0, _FLASH_KEYS - x.size(2))) for x in (k, v))
    return [_pad_heads(x) for x in (q, k, v)]


linear_layer_fp32 = linear_layer_fp16 = linear_layer_bf16 = linear_layer
mlp_gemm_fp32 = mlp_gemm_fp16 = mlp_gemm_bf16 = mlp_gemm
fused_gemm_gelu_fp32 = fused_gemm_gelu_fp16 = fused_gemm_gelu_bf16 = fused_gemm_gelu
softmax_fp32 = softmax_fp16 = softmax_bf16 = softmax
softmax_context_fp32 = softmax_context_fp16 = softmax_context_bf16 = softmax_context
bias_residual_fp32 = bias_residual_fp16 = bias_residual
einsum_sec_sm_ecm_fp32 = einsum_sec_sm_ecm_fp16 = einsum_sec_sm_ecm


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    return F.linear(x, weight if transposed else weight.T, bias)


def _gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def _pad_heads(x: Tensor) -> Tensor:
    """To the next of the head widths that DeepSpeed's flash attention takes."""
    width = x.size(-1)
    padded = next((size for size in (32, 64, 128) if size >= width), width)
    return F.pad(x, (0, padded - width)).contiguous()
