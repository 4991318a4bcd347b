"""The kernels that compress ZeRO's buckets, for four ranks in bf16."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from benchmarks.case import OURS, Case
from ds_xpu.ops.core.dispatch import torch_ops_only
from ds_xpu.ops.quantizer import bucket

RANKS, PIECES_IN_A_ROW = 4, 8


def _case(name: str, bytes_moved: int, call: Callable[[], Any], values: Callable[[], Any]) -> Case:
    def check() -> None:
        actual = values()
        with torch_ops_only():
            wanted = values()
        # Rounding ties may fall either way.
        if (~torch.isclose(actual, wanted, rtol=1e-2, atol=1e-4)).sum() > 0.002 * wanted.numel():
            raise RuntimeError(f"{name} differs from eager torch")

    return Case(name, bytes_moved, {OURS: call}, check)


def _decoded(wire: torch.Tensor, like: torch.Tensor, bits: int) -> torch.Tensor:
    output = torch.zeros_like(like)
    bucket.decode(wire, output, bits)
    return output


def _make(name: str, kind: str, device: torch.device, elements: int) -> Case:
    x = torch.randn(RANKS, elements // RANKS, dtype=torch.bfloat16, device=device)
    if "8" in kind:
        bits = 8
        rows = [list(row.chunk(PIECES_IN_A_ROW)) for row in x]
        encode, read = partial(bucket.encode, rows, x.shape[1], x), x.nbytes
    else:
        bits, x = 4, x.view(1, -1)
        masters = x[0] + torch.randn_like(x[0], dtype=torch.float32) / 10
        encode, read = partial(bucket.encode_difference, masters, x[0]), x.nbytes + masters.nbytes
    wire = encode()
    if kind.startswith("encode"):
        return _case(name, read + wire.nbytes, encode, lambda: _decoded(encode(), x, bits))
    output = torch.zeros_like(x[:1] if kind.startswith("average") else x)
    moved = wire.nbytes + output.nbytes * (2 if bits == 4 else 1)
    decode = partial(bucket.decode, wire, output, bits)
    return _case(name, moved, decode, lambda: _decoded(wire, output, bits))


def cases(device: torch.device, elements: int) -> Iterator[tuple[str, Callable[[str], Case]]]:
    for kind in (
        "encode int8",
        "average int8",
        "decode int8",
        "encode 4-bit changes",
        "add 4-bit changes",
    ):
        yield f"bucket, {kind}", partial(_make, kind=kind, device=device, elements=elements)
