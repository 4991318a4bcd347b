"""Finds in a mask the span of keys that each query sees. That is done once for all layers."""

from collections.abc import Callable, Hashable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

T = TypeVar("T")

ELEMENTS_AT_ONCE = 1 << 23
_remembered: WeakKeyDictionary[Any, dict[Any, tuple[Hashable, Any]]] = WeakKeyDictionary()


class Spans(NamedTuple):
    """int32 by sequence (or one for all) and query: the first key seen, and the one past the last.

    A query that sees nothing has (0, 0). With one more dimension, for heads, they serve as a mask.
    """

    on_host: Tensor
    on_device: Tensor
    is_whole_mask: bool  # or else the mask also has holes or a bias, or differs between heads
    plans: dict[Hashable, Any]  # what has been worked out from them


def spans_of(mask: Tensor | None, is_causal: bool, query: Tensor, keys: int) -> Spans:
    """`mask` has four dimensions. It is boolean, additive, or spans already."""
    queries = query.size(2)
    if mask is None:
        return _unmasked(queries, keys, is_causal, query.device)
    return remembered(mask, _examine, queries, keys)


def remembered(tensor: Tensor, work_out: Callable[..., T], *more: Any) -> T:
    """`work_out(tensor, *more)`, which is kept until the tensor changes or is freed."""
    if tensor.is_inference():  # it has no version
        return work_out(tensor, *more)
    known = _remembered.setdefault(tensor.untyped_storage(), {})
    layout = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
    mark = tensor._version, layout, more
    if known.get(work_out, (None,))[0] != mark:
        with torch.inference_mode(False), torch.no_grad():
            known[work_out] = mark, work_out(tensor, *more)
    return known[work_out][1]


def without_repeats(mask: Tensor) -> Tensor:
    """Undoes `expand`."""
    return mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]


def as_boolean(spans: Tensor, keys: int) -> Tensor:
    at = torch.arange(keys, device=spans.device)
    return (at >= spans[..., :1]) & (at < spans[..., 1:])


def summarize(parts: Iterator[Tensor]) -> tuple[Tensor, bool]:
    """The spans of a mask that comes some queries at a time, and whether they say all it does."""
    spans, verdicts = zip(*map(_summarize, parts), strict=True)
    return torch.cat(spans, 1), bool(torch.stack(verdicts).all())


def _summarize(mask: Tensor) -> tuple[Tensor, Tensor]:
    seen = plain = mask
    if mask.is_floating_point():
        # Scripts mask with the lowest number too. A row that has no other sees all its keys.
        low = torch.finfo(mask.dtype).min / 2
        has_others = mask.amax(-1, keepdim=True) > low / 2
        seen, plain = ~(mask.isneginf() | ((mask <= low) & has_others)), mask == 0
    by_any_head = seen.any(1).view(torch.uint8)
    count = by_any_head.sum(-1, dtype=torch.int32)
    first, last = by_any_head.argmax(-1), mask.size(-1) - by_any_head.flip(-1).argmax(-1)
    spans = torch.stack([first, last], -1).int() * (count > 0)[..., None]
    if plain is not seen or mask.size(1) > 1:
        count = plain.all(1).sum(-1, dtype=torch.int32)
    return spans, (count == spans[..., 1] - spans[..., 0]).all()


def _examine(mask: Tensor, queries: int, keys: int) -> Spans:
    if mask.dtype == torch.int32:
        return _spans(mask[:, 0], True, mask.device)
    mask = without_repeats(mask)
    mask = mask.expand(*mask.shape[:3], keys)
    rows = max(ELEMENTS_AT_ONCE // mask[:, :, 0].numel(), 1)
    spans, is_whole_mask = summarize(iter(mask.split(rows, 2)))
    return _spans(spans.expand(-1, queries, 2), is_whole_mask, mask.device)


@lru_cache(8)
@torch.inference_mode(False)
def _unmasked(queries: int, keys: int, is_causal: bool, device: torch.device) -> Spans:
    rows = torch.arange(1, queries + 1, dtype=torch.int32, device="cpu")
    last = rows.clamp(max=keys) if is_causal else torch.full_like(rows, keys)
    return _spans(torch.stack([torch.zeros_like(last), last], -1)[None], True, device)


def _spans(spans: Tensor, is_whole_mask: bool, device: torch.device) -> Spans:
    on_host = spans.cpu()
    if (on_host == on_host[:1]).all():
        on_host = on_host[:1]
    # A copy, since what is remembered of a tensor must not keep that tensor alive.
    on_host = on_host.clone(memory_format=torch.contiguous_format)
    return Spans(on_host, on_host.to(device, copy=True), is_whole_mask, {})
