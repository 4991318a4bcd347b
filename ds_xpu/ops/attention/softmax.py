"""The masked softmax of a tile of attention scores, with dropout, and its gradient."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ds_xpu.ops.core.cases import PATTERN_LENGTH, Case, Problem, Spread, cases_for, varied
from ds_xpu.ops.core.checks import FLOAT_NAMES, check_plain
from ds_xpu.ops.core.dispatch import run
from ds_xpu.ops.core.noise import scramble
from ds_xpu.runtime import kernels
from ds_xpu.runtime.declarations import declared

_CPP = declared("softmax.cpp")
KEYS_PER_PACK: int = _CPP.KEYS_PER_PACK
_PACKS_PER_ITEM, _LEAST_ITEMS = 4, 32


class Dropout(NamedTuple):
    rate: float
    seed: Tensor  # two int32 on the device, so that drawing it makes the host wait for nothing
    first_row: int  # of the tile, among the whole call's sequences, heads and queries
    all_queries: int

    @property
    def dropped_below(self) -> int:
        return min(round(self.rate * 2**32), 2**32 - 1)

    def kept(self, shape: torch.Size, first_key: int) -> Tensor:
        """The kernel's own draws."""
        count = partial(torch.arange, dtype=torch.int64, device=self.seed.device)
        heads = count(shape[0] * shape[1]).view(*shape[:2], 1, 1)
        rows = self.first_row + heads * self.all_queries + count(shape[2]).view(-1, 1)
        of_row = scramble(scramble(self.seed[0] + (rows >> 32)) + rows)
        of_key = scramble(self.seed[1] + count(first_key, first_key + shape[3]))
        return scramble(of_key ^ of_row) >= self.dropped_below


class Scores(NamedTuple):
    values: Tensor  # fp32, by sequence, head, query and key
    scale: float
    # int32, by sequence (or one for all) and query: the first key seen, and the one past the last.
    spans: Tensor
    first_key: int = 0
    bias: Tensor | None = None  # fp32, with a size of 1 in any but the keys' dimension to broadcast
    dropout: Dropout | None = None


def gain(dtype: torch.dtype) -> float:
    """The probabilities come multiplied by this. In a long row fp16 would lose them."""
    return 2.0**14 if dtype == torch.float16 else 1.0


def softmax(scores: Scores, dtype: torch.dtype, upstream: Tensor | None = None) -> list[Tensor]:
    """The probabilities, and given their gradient, that of the logits.

    What dropout keeps is not scaled up. A row that sees no key gives zeros.
    """
    values, spans, bias = scores.values, scores.spans, scores.bias
    for name, tensor in (("scores", values), ("upstream", upstream), ("bias", bias)):
        if tensor is not None:
            check_plain(name, tensor, [torch.float32], values.device)
            if tensor.size(-1) % KEYS_PER_PACK or tensor.data_ptr() % _CPP.PACK_BYTES:
                raise ValueError(f"{name} must hold whole, aligned packs of {KEYS_PER_PACK} keys")
    spans = spans.expand(len(values), values.size(2), 2)
    check_plain("spans", spans[0], [torch.int32], values.device)
    bias = None if bias is None else bias.expand_as(values)
    return run(_launch, _fallback, scores._replace(spans=spans, bias=bias), dtype, upstream)


def _launch(scores: Scores, dtype: torch.dtype, upstream: Tensor | None) -> list[Tensor]:
    values, dropout, is_backward = scores.values, scores.dropout, upstream is not None
    name = f"softmax_{'backward_' * is_backward}{FLOAT_NAMES[dtype]}"
    kernel = kernels.load(values.device, "softmax", name)
    results = [torch.empty_like(values, dtype=dtype) for _ in range(1 + is_backward)]
    _, heads, queries, keys = values.shape
    strides = (0, 0, 0) if scores.bias is None else scores.bias.stride()
    arguments = _CPP.Arguments(
        scores=values,
        upstream=upstream,
        probabilities=results[0],
        gradient=results[-1],
        spans=scores.spans,
        bias=scores.bias,
        seed=dropout and dropout.seed,
        span_stride=scores.spans.stride(0),
        bias_sequence_stride=strides[0],
        bias_head_stride=strides[1],
        bias_query_stride=strides[2],
        first_row=dropout.first_row if dropout else 0,
        all_queries=dropout.all_queries if dropout else 0,
        heads=heads,
        queries=queries,
        keys=keys,
        first_key=scores.first_key,
        dropped_below=dropout.dropped_below if dropout else 0,
        scale=scores.scale,
        gain=gain(dtype),
    )
    wanted = 1 << ((keys - 1) // (KEYS_PER_PACK * _PACKS_PER_ITEM)).bit_length()
    items = min(max(wanted, _LEAST_ITEMS), _CPP.MAX_ITEMS)
    is_alone = kernel.queue.geometry.cpu_layout
    kernel.launch(arguments, values.numel() // keys, 1 if is_alone else items)
    return results


def _fallback(scores: Scores, dtype: torch.dtype, upstream: Tensor | None) -> list[Tensor]:
    values, (first, last) = scores.values, scores.spans[:, None].split(1, -1)
    keys = torch.arange(values.size(-1), dtype=torch.int32, device=values.device) + scores.first_key
    logits = values * scores.scale + (0 if scores.bias is None else scores.bias)
    logits = logits.masked_fill((keys < first) | (keys >= last), -torch.inf)
    weights = logits.softmax(-1).masked_fill(logits.isneginf().all(-1, keepdim=True), 0)
    kept = scores.dropout.kept(values.shape, scores.first_key) if scores.dropout else 1
    results = [weights * kept * gain(dtype)]
    if upstream is not None:
        upstream = upstream * kept
        results.append(weights * (upstream - (weights * upstream).sum(-1, keepdim=True)))
    return [each.to(dtype) for each in results]


@cases_for("softmax")
def _cases() -> Iterator[Case]:
    for dtype, name in FLOAT_NAMES.items():
        for way in ("", "backward_"):
            problem = partial(_problem, dtype, bool(way))
            yield Case(f"softmax {way.replace('_', ' ')}{name}", [f"softmax_{way}{name}"], problem)


def _problem(dtype: torch.dtype, is_backward: bool, spread: Spread) -> Problem:
    keys = 2048
    queries = PATTERN_LENGTH // keys
    values, upstream = (spread(varied(n, torch.float32)).view(-1, 1, queries, keys) for n in (3, 5))
    rows = torch.arange(queries, dtype=torch.int32, device="cpu")
    spans = torch.stack([rows * 3, keys - rows], -1)[None].to(values.device)
    seed = spans[0, 1].clone()
    # Every sequence drops the same keys, since the results must repeat the pattern.
    scores = Scores(values, 0.75, spans, 0, upstream[:1], Dropout(0.25, seed, 7, all_queries=0))
    given = upstream if is_backward else None
    return Problem(lambda: softmax(scores, dtype, given), [values, upstream][: 1 + is_backward])
