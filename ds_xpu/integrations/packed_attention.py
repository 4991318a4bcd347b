"""Transformers' `attn_implementation="ds_xpu"`: padded and packed batches with no square mask.

In its place the layers pass the span of keys that each query sees.
"""

from typing import Any

import torch
from torch import Tensor

NAME = "ds_xpu"
_ELEMENTS_AT_ONCE = 1 << 25


def register() -> None:
    from transformers.masking_utils import AttentionMaskInterface
    from transformers.modeling_utils import AttentionInterface

    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, _mask)


def _mask(**given: Any) -> Tensor | None:
    """Transformers' own rule for the mask, worked out some queries at a time."""
    from transformers.masking_utils import sdpa_mask

    from ds_xpu.attention.masks import summarize

    by_position = "cache_position" in given and "q_length" not in given  # in Transformers 4
    queries = len(given["cache_position"]) if by_position else given["q_length"]
    if queries != given["kv_length"]:  # generation, or attention to another sequence
        return sdpa_mask(**given)
    rows = max(_ELEMENTS_AT_ONCE // (given["batch_size"] * queries), 1)

    def part(start: int) -> Any:
        these = {
            "q_length": min(rows, queries - start),
            "q_offset": given.get("q_offset", 0) + start,
        }
        if by_position:
            these = {"cache_position": given["cache_position"][start : start + rows]}
        whole: dict[str, Any] = {
            "allow_is_causal_skip": False,
            "allow_is_bidirectional_skip": False,
        }
        return sdpa_mask(**given | these | whole)

    spans, is_whole_mask = summarize(map(part, range(0, queries, rows)))
    return spans[:, None] if is_whole_mask else sdpa_mask(**given)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **given: Any
) -> tuple[Tensor, None]:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    from ds_xpu.attention import masks
    from ds_xpu.attention.function import attend

    mask, keys = attention_mask, key.size(2)
    is_spans = mask is not None and mask.dtype == torch.int32
    if query.size(2) == keys and (documents := _documents(given, keys)) is not None:
        if mask is None:
            is_causal = given.get("is_causal")
            is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
            mask, is_spans = masks.spans_of(None, is_causal, query, keys).on_device[:, None], True
        mask = masks.remembered(mask, _within, documents)
    # Transformers says what it cannot do with these.
    is_unusual = any(given.get(name) is not None for name in ("softcap", "position_bias"))
    if is_spans and (is_unusual or query.dtype == torch.float64):
        mask, is_spans = masks.as_boolean(mask, keys), False
    if not is_spans:
        return sdpa_attention_forward(module, query, key, value, mask, **given)
    if torch.is_autocast_enabled(kind := query.device.type):
        query, key, value = (
            each.to(torch.get_autocast_dtype(kind)) for each in (query, key, value)
        )
    output = attend(query, key, value, mask, given.get("dropout", 0.0), False, given.get("scaling"))
    return output.transpose(1, 2), None


class _Documents:
    """Each token's document, as spans. It is compared by identity, unlike a tensor."""

    def __init__(self, starts_here: Tensor) -> None:
        tokens = starts_here.size(1)
        at = torch.arange(tokens, device=starts_here.device)
        first = (at * starts_here).cummax(1).values
        following = torch.where(starts_here.roll(-1, 1), at + 1, tokens)
        last = following.flip(1).cummin(1).values.flip(1)
        self.spans = torch.stack([first, last], -1).int()[:, None]


def _documents(given: dict[str, Any], tokens: int) -> _Documents | None:
    """As flash attention finds them. Transformers' mask misses them while there is a cache."""
    from ds_xpu.attention.masks import remembered

    if (ends := given.get("cu_seq_lens_q")) is not None:
        return remembered(ends, _from_ends, tokens)
    positions = given.get("position_ids")
    if positions is not None and positions.shape[1:] == (tokens,):
        return remembered(positions, _from_positions)
    return None


def _from_ends(ends: Tensor, tokens: int) -> _Documents:
    marks = torch.isin(torch.arange(int(ends[-1]), device=ends.device), ends)
    return _Documents(torch.nn.functional.pad(marks, (0, -len(marks) % tokens)).view(-1, tokens))


def _from_positions(positions: Tensor) -> _Documents | None:
    starts = (positions == positions.min()) & (positions.diff(prepend=positions[:, :1]) < 1)
    return _Documents(starts) if starts[:, 1:].any() else None


def _within(mask: Tensor, documents: _Documents) -> Tensor:
    from ds_xpu.attention.masks import as_boolean

    spans = documents.spans.to(mask.device)
    if mask.dtype != torch.int32:
        same = as_boolean(spans, mask.size(-1))
        return mask & same if mask.dtype == torch.bool else mask.where(same, -torch.inf)
    first, last = mask[..., :1].maximum(spans[..., :1]), mask[..., 1:].minimum(spans[..., 1:])
    return torch.cat([first, last], -1) * (first < last)
