"""The attention of `transformer_inference`: rotary positions, grouped queries and windows."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

# Takes the new keys and values, [batch, heads, tokens, width], and returns all of them so far.
Remember = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def softmax_context(
    qkv: Tensor,
    mask: Tensor,
    rotary_dim: int | None,
    rotate_half: bool,
    rotate_every_two: bool,
    heads: int,
    kv_heads: int,
    norm_factor: float,
    causal: bool,
    local_attention: bool,
    window_size: int,
    no_masking: bool,
    layer_id: int,
    layer_count: int,
    alibi: Tensor,
    rope_theta: float,
    is_prompt: bool,
    token_idx: Tensor | None,
    position_ids: Tensor | None,
    *,
    remember: Remember | None = None,
) -> list[Tensor]:
    """Without `remember`, a causal layer keeps its keys and values in DeepSpeed's workspace."""
    kv_heads = kv_heads if kv_heads > 0 else heads
    by_head = qkv.unflatten(-1, (heads + 2 * kv_heads, -1)).transpose(1, 2)
    q, k, v = by_head.split([heads, kv_heads, kv_heads], dim=1)
    length, start = q.size(2), 0
    if causal and not remember:
        workspace = _Workspace(layer_id, layer_count, length)
        remember, start = workspace.remember, workspace.start

    if rotary_dim and rotary_dim > 0 and (rotate_half or rotate_every_two):
        if position_ids is None:
            position_ids = torch.arange(start, start + length, device=q.device).unsqueeze(0)
        exponents = torch.arange(0, rotary_dim, 2, device=q.device) / rotary_dim
        angles = position_ids[:, None, :, None] / rope_theta**exponents
        cos, sin = angles.cos().to(q.dtype), angles.sin().to(q.dtype)
        q, k = _rotate(q, cos, sin, rotate_half), _rotate(k, cos, sin, rotate_half)
    if remember:
        k, v = remember(k, v)

    bias = None if no_masking else _additive(mask, q.dtype)[..., : k.size(2)]
    if alibi.dim() > 1:
        slopes = alibi.unflatten(0, (-1, heads))
        bias = slopes if bias is None else bias + slopes
    # torch's fastest kernels take no mask, and their `is_causal` serves only a whole prompt.
    plain_causal = causal and bias is None and not local_attention and length == k.size(2)
    if not plain_causal and (local_attention or (causal and length > 1)):
        hidden = hidden_keys(length, k.size(2), causal, window_size * local_attention, q.device)
        bias = torch.where(hidden, -torch.inf, q.new_zeros(()) if bias is None else bias)
    context = F.scaled_dot_product_attention(
        q, k, v, bias, is_causal=plain_causal, scale=norm_factor**2, enable_gqa=k.size(1) != heads
    )
    return [context.transpose(1, 2).flatten(2), k, v]


def hidden_keys(queries: int, keys: int, causal: bool, window: int, device: torch.device) -> Tensor:
    """[queries, keys], where the queries are the last tokens. A window of 0 has no limit."""
    positions = torch.arange(keys, device=device)
    age = positions[keys - queries :, None] - positions
    return ((age < 0) & causal) | (age >= (window or keys))


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    mask = mask[:, None, None, :] if mask.dim() == 2 else mask
    if mask.is_floating_point():
        return mask.to(dtype)
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask == 0, torch.finfo(dtype).min)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, by_halves: bool) -> Tensor:
    """Turns pairs of the leading channels: i with i + half, or else each with its neighbour."""
    half = cos.size(-1)
    turned, rest = x[..., : 2 * half], x[..., 2 * half :]
    pair_dim, shape = (-2, (2, half)) if by_halves else (-1, (half, 2))
    a, b = turned.unflatten(-1, shape).unbind(pair_dim)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], pair_dim).flatten(-2)
    return torch.cat([turned, rest], -1) if rest.numel() else turned


class _Workspace:
    """One call's use of DeepSpeed's cache, which its own functions allocate, repeat and release."""

    def __init__(self, layer_id: int, layer_count: int, length: int) -> None:
        # DeepSpeed imports every module of this package, perhaps while it is half loaded itself.
        from deepspeed.ops.transformer.inference.op_binding.workspace import InferenceContext

        self._context = InferenceContext.Instance()
        self._layer_id, self._is_last = layer_id, layer_id == layer_count - 1
        # As on CUDA, several tokens start a sequence. The count includes the token to come.
        self.start = 0 if length > 1 else max(self._context.current_tokens() - 1, 0)

    def remember(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        context = self._context
        batch, heads, limit, width = context.kv_cache_size
        if (tokens := self.start + k.size(2)) > limit:
            raise ValueError(f"{tokens} tokens do not fit max_out_tokens={limit}. Raise it.")
        # DeepSpeed sizes the cache once, for the first batch, and with a key for every query head.
        if len(k) > batch or k.size(1) != heads:
            context.kv_cache_size = torch.Size([max(len(k), batch), k.size(1), limit, width])
            context.kv_cache = None
        k, v = context.update_cache(self._layer_id, None, self.start == 0, k, v)
        if self._is_last:
            context.advance_tokens()
        return k, v
