"""A mask of padding or of packed documents, as calls of torch's flash kernel that need no mask."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ds_xpu.attention import tiles
from ds_xpu.attention.call import Call, by_token

_aten = torch.ops.aten
# A call costs the host about as much as these cost in a tile. Very short documents go in tiles.
_SCORES_FOR_A_CALL = 1 << 20
_CALLS_FOR_FREE = 16


@dataclass
class Piece:
    """Queries that all see the same keys, or a causal square."""

    sequences: slice
    first_query: int
    first_key: int
    keys: int
    queries: int = 1
    is_causal: bool = False

    def of_queries(self, tensor: Tensor) -> Tensor:
        return tensor[self.sequences, :, self.first_query : self.first_query + self.queries]

    def of_keys(self, tensor: Tensor) -> Tensor:
        return tensor[self.sequences, :, self.first_key : self.first_key + self.keys]

    def inputs(self, call: Call) -> list[Tensor]:
        parts = self.of_queries(call.query), self.of_keys(call.key), self.of_keys(call.value)
        return list(map(_dense, parts))


def pieces_of(call: Call) -> list[Piece] | None:
    """None where the flash kernel cannot serve, or the tiles are faster."""
    query, channels = call.query, call.value.size(-1)
    is_plain = call.bias is None and not call.dropout and query.size(-1) == channels
    if not (is_plain and has_kernel(query.device, query.dtype, channels)):
        return None
    plans, name = call.spans.plans, ("flash", query.shape)
    if name not in plans:
        found = list(_pieces(call.spans.on_host))
        in_tiles = sum(
            query[batch.sequences, batch.heads, tile.queries, 0].numel()
            * (tile.keys.stop - tile.keys.start)
            for batch in tiles.batches_of(call)
            for tile in batch.tiles
        )
        is_worth_it = len(found) <= max(in_tiles // _SCORES_FOR_A_CALL, _CALLS_FOR_FREE)
        plans[name] = found if is_worth_it else None
    return plans[name]


@cache
def has_kernel(device: torch.device, dtype: torch.dtype, channels: int) -> bool:
    """torch is asked, since the answer depends on the card and on torch's release."""
    if channels % 32:  # torch pads other heads before it calls the kernel
        return False
    with torch.inference_mode(False), sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        probe = torch.empty(1, 2, 128, channels, dtype=dtype, device=device)
        return torch._fused_sdp_choice(probe, probe, probe) == SDPBackend.FLASH_ATTENTION.value


def forward(call: Call, pieces: list[Piece]) -> tuple[Tensor, Tensor]:
    """The output, and the logarithm of each row's sum."""
    output = by_token(call.query, call.value.size(-1)).zero_()
    log_sums = output.new_zeros(output.shape[:3], dtype=torch.float32)
    kernel = _kernel(output, "")
    for piece in pieces:
        results = kernel(*piece.inputs(call), 0.0, piece.is_causal, scale=call.scale)
        piece.of_queries(output).copy_(results[0])
        piece.of_queries(log_sums).copy_(results[1])
    return output, log_sums


def backward(
    call: Call, pieces: list[Piece], grad: Tensor, output: Tensor, log_sums: Tensor
) -> list[Tensor]:
    grads = [by_token(each, each.size(-1)).zero_() for each in call[:3]]
    kernel, unused = _kernel(output, "_backward"), grad.new_empty(2, dtype=torch.uint64)
    for piece in pieces:
        tensors = [_dense(piece.of_queries(grad)), *piece.inputs(call)]
        tensors += [_dense(piece.of_queries(output)), piece.of_queries(log_sums).contiguous()]
        settings: tuple[Any, ...] = 0.0, piece.is_causal
        if not grad.is_cpu:  # a GPU's kernel also takes ragged batches, and dropout's seed
            settings = None, None, piece.queries, piece.keys, *settings, unused, unused
        found = kernel(*tensors, *settings, scale=call.scale)
        piece.of_queries(grads[0]).copy_(found[0])
        piece.of_keys(grads[1]).add_(found[1])
        piece.of_keys(grads[2]).add_(found[2])
    return grads


def _kernel(tensor: Tensor, way: str) -> Any:
    return getattr(_aten, f"_scaled_dot_product_flash_attention{'_for_cpu' * tensor.is_cpu}{way}")


def _dense(tensor: Tensor) -> Tensor:
    """In the one layout that the XPU's kernel takes in every release."""
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def _pieces(spans: Tensor) -> Iterator[Piece]:
    for index, rows in enumerate(spans.tolist()):
        sequences = slice(index, index + 1) if len(spans) > 1 else slice(None)
        piece: Any = None
        for query, (first, last) in enumerate(rows):
            growth = last - first - piece.keys if piece and piece.first_key == first else None
            if piece and growth == 0 and not piece.is_causal:
                piece.queries += 1
            elif piece and growth == 1 and (piece.is_causal or piece.queries == piece.keys == 1):
                piece.queries, piece.keys, piece.is_causal = piece.keys + 1, piece.keys + 1, True
            else:
                piece = Piece(sequences, query, first, last - first) if last else None
                if piece:
                    yield piece  # the rows that follow may still add to it
