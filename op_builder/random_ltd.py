"""The op module behind random layerwise token dropping. torch's own gather and scatter serve it."""

from torch import Tensor


def token_sort_(token_ids: Tensor, original_tokens: int) -> Tensor:
    return token_ids.copy_(token_ids.sort().values)


def token_gather(activations: Tensor, token_ids: Tensor, batch_first: bool) -> Tensor:
    return activations.gather(*_along_sequence(activations, token_ids, batch_first))


def token_scatter_(
    activations: Tensor, kept: Tensor, token_ids: Tensor, batch_first: bool
) -> Tensor:
    return activations.scatter_(*_along_sequence(activations, token_ids, batch_first), kept)


def _along_sequence(
    activations: Tensor, token_ids: Tensor, batch_first: bool
) -> tuple[int, Tensor]:
    """The sequence's dimension, and an index for every channel. The ids are always batch first."""
    index = token_ids.long() if batch_first else token_ids.long().T
    return int(batch_first), index.unsqueeze(2).expand(-1, -1, activations.size(2))
