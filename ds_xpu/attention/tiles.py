"""Attention a tile of scores at a time, which the backward pass computes again.

A tile is some queries of some heads, with just the keys that any of them sees.
"""

import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ds_xpu.attention.call import Call, by_token
from ds_xpu.ops.attention.softmax import KEYS_PER_PACK, Dropout, Scores, gain, softmax

# 128 MiB in fp32: long enough to hide its launches, and far below Arc A-series' cap on a tensor.
MOST_SCORES = 1 << 25
# More would compute more of the scores that a causal mask hides.
MOST_QUERIES = 512
_ROWS_OF_A_PRODUCT = 32  # matrix engines are fastest on a multiple of this


class Tile(NamedTuple):
    queries: slice
    keys: slice  # whole packs, which may end in padding


class Batch(NamedTuple):
    """The heads that go through their tiles together: whole sequences, or a part of one."""

    sequences: slice
    heads: slice
    key_heads: slice
    tiles: list[Tile]


def batches_of(call: Call) -> list[Batch]:
    plans, name = call.spans.plans, (call.query.shape, call.key.shape, MOST_SCORES, MOST_QUERIES)
    if name not in plans:
        plans[name] = list(_batches(call))
    return plans[name]


def forward(call: Call) -> Tensor:
    output = by_token(call.query, call.value.size(-1)).zero_()
    factor = 1 / (1 - call.dropout) / gain(output.dtype)
    for batch in batches_of(call):
        keys, values = _keys_and_values(call, batch)
        for tile in batch.tiles:
            at = batch.sequences, batch.heads, tile.queries
            queries = call.query[at].reshape(len(keys), -1, keys.size(-1))
            scores = _scores(call, batch, tile, _product(queries, keys[:, tile.keys].mT))
            (weights,) = softmax(scores, output.dtype)
            del scores
            weights = weights.view(*queries.shape[:2], -1)
            _store(output[at], _product(weights, values[:, tile.keys]), factor)
    return output


def backward(call: Call, grad: Tensor, for_bias: bool) -> list[Tensor]:
    """The gradients of the query, key and value, and of the bias if it is asked for."""
    grads = [by_token(each, each.size(-1)) for each in call[:3]]
    grads[0].zero_()
    if for_bias and call.bias is not None:
        grads.append(torch.zeros(call.bias.shape, dtype=torch.float32, device=grad.device))
    factor, dtype = 1 / (1 - call.dropout), grad.dtype
    for batch in batches_of(call):
        keys, values = _keys_and_values(call, batch)
        sums = [torch.zeros_like(each, dtype=torch.float32) for each in (keys, values)]
        for tile in batch.tiles:
            at, seen = (batch.sequences, batch.heads, tile.queries), keys[:, tile.keys]
            queries = call.query[at].reshape(len(keys), -1, keys.size(-1))
            ours = grad[at].reshape(len(keys), -1, values.size(-1))
            scores = _scores(call, batch, tile, _product(queries, seen.mT))
            upstream = _product(ours, values[:, tile.keys].mT).view_as(scores.values)
            weights, of_logits = softmax(scores, torch.float32 if for_bias else dtype, upstream)
            del scores, upstream
            if for_bias:  # its gradient is a long sum, so the terms are not rounded first
                _add_to_bias(grads[3], batch, tile, of_logits, call.key.size(2), factor)
                weights, of_logits = weights.mul_(gain(dtype)).to(dtype), of_logits.to(dtype)
            weights, of_logits = (each.view(*ours.shape[:2], -1) for each in (weights, of_logits))
            _store(grads[0][at], _product(of_logits, seen), factor * call.scale)
            sums[0][:, tile.keys].add_(_product(of_logits.mT, queries))
            sums[1][:, tile.keys].add_(_product(weights.mT, ours))
            del weights, of_logits
        factors = factor * call.scale, factor / gain(dtype)
        for whole, total, each in zip(grads[1:3], sums, factors, strict=True):
            _store(whole[batch.sequences, batch.key_heads], total[:, : whole.size(2)], each)
    return grads


def _batches(call: Call) -> Iterator[Batch]:
    """Launches bound small tiles, so a batch has the heads that fill the average one."""
    sequences, heads, queries, _ = call.query.shape
    key_heads, spans = call.key.size(1), call.spans.on_host
    sharing = heads // key_heads
    widths = [tile.keys.stop - tile.keys.start for tile in _tiles(spans, MOST_SCORES)] or [1]
    scores = sharing * min(MOST_QUERIES, queries) * sum(widths) / len(widths)
    # The keys of a batch, and their gradients in fp32, must be no larger than a tile either.
    keys = call.key.size(2) * max(call.key.size(3) + call.value.size(3), sharing)
    at_once = max(min(int(2 ** round(math.log2(MOST_SCORES / scores))), MOST_SCORES // keys), 1)
    step = min(max(at_once // key_heads, 1), sequences)
    room = MOST_SCORES // (step * min(at_once, key_heads) * sharing)
    shared = _tiles(spans, room) if len(spans) == 1 else []
    for start in range(0, sequences, step):
        these = slice(start, start + step)
        tiles = shared if len(spans) == 1 else _tiles(spans[these], room)
        for first in range(0, key_heads, at_once):
            last = first + at_once
            yield Batch(these, slice(first * sharing, last * sharing), slice(first, last), tiles)


def _tiles(spans: Tensor, room: int) -> list[Tile]:
    """Each has at most `room` scores of a head, or else one query."""
    lasts = spans[..., 1].amax(0).tolist()
    firsts = spans[..., 0].masked_fill(spans[..., 1] == 0, max(lasts)).amin(0).tolist()

    def tile(queries: slice) -> Tile:
        first, last = min(firsts[queries]), max(lasts[queries])
        return Tile(queries, slice(first - first % KEYS_PER_PACK, last + -last % KEYS_PER_PACK))

    tiles, start = [], 0
    while start < len(lasts):
        keys = tile(slice(start, start + MOST_QUERIES)).keys
        rows = min(max(room // max(keys.stop - keys.start, 1), 1), MOST_QUERIES)
        rows -= rows % _ROWS_OF_A_PRODUCT if rows > _ROWS_OF_A_PRODUCT else 0
        if (found := tile(slice(start, start := start + rows))).keys.stop:
            tiles.append(found)
    return tiles


def _keys_and_values(call: Call, batch: Batch) -> list[Tensor]:
    padding = -call.key.size(2) % KEYS_PER_PACK
    parts = (each[batch.sequences, batch.key_heads].flatten(0, 1) for each in call[1:3])
    return [pad(each, (0, 0, 0, padding)) if padding else each.contiguous() for each in parts]


def _scores(call: Call, batch: Batch, tile: Tile, products: Tensor) -> Scores:
    _, heads, queries, _ = call.query.shape
    shape = call.query[batch.sequences, batch.heads, tile.queries].shape[:3]
    spans, bias, dropout = call.spans.on_device, call.bias, None
    spans = spans[batch.sequences if len(spans) > 1 else slice(1), tile.queries]
    if bias is not None:
        bias = _part(bias.expand(*bias.shape[:3], call.key.size(2)), batch, tile)
        bias = torch.where(bias, 0.0, -torch.inf) if bias.dtype == torch.bool else bias
        room = products.new_zeros(*bias.shape[:3], products.size(-1))
        room[..., : bias.size(-1)] = bias
        bias = room
    if call.seed is not None:
        row = (batch.sequences.start * heads + batch.heads.start) * queries + tile.queries.start
        dropout = Dropout(call.dropout, call.seed, row, queries)
    return Scores(products.view(*shape, -1), call.scale, spans, tile.keys.start, bias, dropout)


def _part(bias: Tensor, batch: Batch, tile: Tile) -> Tensor:
    cuts = zip(bias.shape, (batch.sequences, batch.heads, *tile), strict=True)
    return bias[tuple(cut if size > 1 else slice(1) for size, cut in cuts)]


def _add_to_bias(
    total: Tensor, batch: Batch, tile: Tile, grad: Tensor, keys: int, factor: float
) -> None:
    ours = _part(total, batch, tile)
    ours.add_(grad[..., : keys - tile.keys.start].sum_to_size(ours.shape), alpha=factor)


def _store(target: Tensor, values: Tensor, factor: float) -> None:
    target.copy_((values if factor == 1 else values.mul_(factor)).view(target.shape))


def _product(first: Tensor, second: Tensor) -> Tensor:
    """In fp32, as a flash kernel has it."""
    if first.dtype != torch.float32 and _has_wide_products(first.device.type):
        return torch.bmm(first, second, out_dtype=torch.float32)
    return torch.bmm(first.float(), second.float())


@cache
def _has_wide_products(device_type: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::bmm.dtype", device_type.upper())
