"""One call of attention, as the tiles and the flash kernel get it."""

from typing import NamedTuple

from torch import Tensor

from ds_xpu.attention.masks import Spans


class Call(NamedTuple):
    """Tensors are by sequence, head, token and channel. Query heads may share a key's head."""

    query: Tensor
    key: Tensor
    value: Tensor
    spans: Spans
    bias: Tensor | None  # a mask that says more than its spans, or that needs its gradient
    scale: float
    dropout: float
    seed: Tensor | None


def by_token(like: Tensor, channels: int) -> Tensor:
    """A new tensor with a token's heads side by side, as flash and the next layer have them."""
    sequences, heads, tokens, _ = like.shape
    return like.new_empty(sequences, tokens, heads, channels).transpose(1, 2)
