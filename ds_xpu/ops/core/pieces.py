"""Tensors that are read as if they lay end to end."""

from array import array
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from ds_xpu.ops.core import table

Piece = Tensor | int  # an int is that many zeros
_NEVER_ENDS = 2**63 - 1


def size_of(piece: Piece) -> int:
    return piece if isinstance(piece, int) else piece.numel()


def pieces_table(device: torch.device, pieces: Sequence[Piece]) -> Tensor:
    """For `Flat.pieces` in partition.hpp."""
    starts = accumulate(map(size_of, pieces), initial=0)
    addresses = (0 if isinstance(piece, int) else piece.data_ptr() for piece in pieces)
    return table.upload(device, array("Q", [*starts, _NEVER_ENDS, *addresses, 0]).tobytes())


def joined(pieces: Sequence[Piece], like: Tensor) -> Tensor:
    """One flat copy, with the type and device of `like`."""
    tensors = [like.new_zeros(p) if isinstance(p, int) else p.flatten() for p in pieces]
    return torch.cat(tensors, out=like.new_empty(sum(map(Tensor.numel, tensors))))
