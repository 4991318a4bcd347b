"""The op module behind DS4Sci_EvoformerAttention, on torch's ops.

Queries are taken a few at a time, so that the scores in hand are never larger than K itself.
Q, K and V are [batch, sequences, length, heads, width]. An absent bias, or a gradient that nobody
wants, is an empty tensor.
"""

from collections.abc import Iterator

import torch
from torch import Tensor


def attention(
    q: Tensor, k: Tensor, v: Tensor, key_bias: Tensor, pair_bias: Tensor, out: Tensor, lse: Tensor
) -> None:
    with torch.autocast(q.device.type, enabled=False):
        values = _by_head(v)
        for rows, scores in _score_blocks(_by_head(q), _by_head(k), key_bias, pair_bias):
            lse[..., rows] = scores.logsumexp(-1).flatten(end_dim=-3)
            out[..., rows, :, :] = (scores.softmax(-1) @ values).transpose(-2, -3)


def attention_bwd(
    out_grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    delta: Tensor,
    key_bias: Tensor,
    pair_bias: Tensor,
    q_grad: Tensor,
    k_grad: Tensor,
    v_grad: Tensor,
    key_bias_grad: Tensor,
    pair_bias_grad: Tensor,
) -> None:
    """A block has whole rows of scores, so it needs neither `out`, `lse` nor `delta`."""
    queries, keys, values, out_grads = map(_by_head, (q, k, v, out_grad))
    key_sums, value_sums = torch.zeros_like(keys), torch.zeros_like(values)
    scale = q.size(-1) ** -0.5
    with torch.autocast(q.device.type, enabled=False):
        for rows, scores in _score_blocks(queries, keys, key_bias, pair_bias):
            weights = scores.softmax(-1)
            score_grads = (out_grads[..., rows, :] @ values.mT).mul_(weights)
            score_grads.addcmul_(weights, score_grads.sum(-1, keepdim=True), value=-1)

            q_grad[..., rows, :, :] = (score_grads @ keys).mul_(scale).transpose(-2, -3)
            key_sums += score_grads.mT @ queries[..., rows, :]
            value_sums += weights.mT @ out_grads[..., rows, :]
            if key_bias_grad.numel():
                key_bias_grad += score_grads.sum_to_size(key_bias_grad.shape)
            if pair_bias_grad.numel():
                block = pair_bias_grad[..., rows, :]
                block.copy_(score_grads.sum_to_size(block.shape))
    k_grad.copy_(key_sums.mul_(scale).transpose(-2, -3))
    v_grad.copy_(value_sums.transpose(-2, -3))


def _by_head(x: Tensor) -> Tensor:
    return x.transpose(-2, -3).float().contiguous()


def _score_blocks(
    queries: Tensor, keys: Tensor, key_bias: Tensor, pair_bias: Tensor
) -> Iterator[tuple[slice, Tensor]]:
    length, width = queries.shape[-2:]
    step = min(width, (length + 1) // 2)
    for start in range(0, length, step):
        rows = slice(start, min(start + step, length))
        scores = (queries[..., rows, :] * width**-0.5) @ keys.mT
        if key_bias.numel():
            scores += key_bias
        if pair_bias.numel():
            scores += pair_bias[..., rows, :]
        yield rows, scores
