"""NF4, the 4-bit format of QLoRA (Dettmers et al., 2023), laid out as bitsandbytes has it.

A block's scale is its largest magnitude, which the values' own type holds exactly.
"""

from collections.abc import Iterator
from functools import cache, partial

import torch
from torch import Tensor

from ds_xpu.ops.core.cases import Case, Problem, Spread, cases_for, positions, varied
from ds_xpu.ops.core.checks import FLOAT_NAMES, check_plain
from ds_xpu.ops.core.dispatch import run
from ds_xpu.runtime import kernels
from ds_xpu.runtime.declarations import declared

_CPP = declared("nf4.cpp")
BLOCK_SIZE: int = _CPP.BLOCK_SIZE
_ITEMS = 256
_VALUES_AT_ONCE = 1 << 24
_OUTERMOST_QUANTILE = 0.9677083  # the paper's


@cache
@torch.inference_mode(False)
def levels(device: torch.device) -> Tensor:
    """Quantiles of the normal distribution: seven below zero and eight above, up to 1."""
    below, above = (
        torch.linspace(_OUTERMOST_QUANTILE, 0.5, count, dtype=torch.float32, device="cpu")
        for count in (8, 9)
    )
    found = torch.cat([-torch.special.ndtri(below[:-1]), torch.special.ndtri(above).flip(0)])
    return (found / found[-1]).to(device)


def encode(values: Tensor) -> tuple[Tensor, Tensor]:
    """The codes and scales of whole blocks. It runs once for a weight, so torch's ops serve."""
    table = levels(values.device)
    borders, codes, scales = (table[1:] + table[:-1]) / 2, [], []
    for part in values.reshape(-1, BLOCK_SIZE).split(_VALUES_AT_ONCE // BLOCK_SIZE):
        scales.append(part.abs().amax(1))
        scaled = (part.float() / scales[-1][:, None]).nan_to_num_(0)
        pairs = torch.bucketize(scaled, borders, out_int32=True).to(torch.uint8).view(-1, 2)
        codes.append(pairs[:, 0] << 4 | pairs[:, 1])
    return torch.cat(codes), torch.cat(scales)


def decode_into(output: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    check_plain("output", output, FLOAT_NAMES)
    check_plain("codes", codes, [torch.uint8], output.device)
    check_plain("scales", scales, [output.dtype], output.device)
    if not output.numel() == 2 * codes.numel() == BLOCK_SIZE * scales.numel():
        raise ValueError(f"{output.numel()} values do not match their codes and scales")
    if output.data_ptr() % _CPP.PACK_BYTES or codes.data_ptr() % 4:
        raise ValueError("output and codes must each start on a pack's boundary")
    run(_launch, _fallback, output, codes, scales)
    return output


def _launch(output: Tensor, codes: Tensor, scales: Tensor) -> None:
    kernel = kernels.load(output.device, "nf4", f"nf4_decode_{FLOAT_NAMES[output.dtype]}")
    packs, table = output.numel() // _CPP.VALUES_PER_PACK, levels(output.device)
    arguments = _CPP.Arguments(codes=codes, scales=scales, levels=table, output=output, packs=packs)
    items = 1 if kernel.queue.geometry.cpu_layout else _ITEMS
    kernel.launch(arguments, -(-packs // _CPP.PACKS_PER_GROUP), items)


def _fallback(output: Tensor, codes: Tensor, scales: Tensor) -> None:
    blocks = output.view(-1, BLOCK_SIZE), codes.view(len(scales), -1), scales[:, None]
    parts = (each.split(_VALUES_AT_ONCE // BLOCK_SIZE) for each in blocks)
    for target, pairs, scale in zip(*parts, strict=True):
        picked = levels(output.device)[torch.stack([pairs >> 4, pairs & 15], -1).int()]
        target.copy_(picked.view_as(target) * scale)


@cases_for("nf4")
def _cases() -> Iterator[Case]:
    for dtype, name in FLOAT_NAMES.items():
        yield Case(f"nf4 decode {name}", [f"nf4_decode_{name}"], partial(_problem, dtype))


def _problem(dtype: torch.dtype, spread: Spread) -> Problem:
    pattern = (positions() * 7 % 256).to(torch.uint8)
    codes, scales = spread(pattern), spread(varied(3, dtype)[: 2 * len(pattern) // BLOCK_SIZE])
    output = scales.new_empty(2 * len(codes))
    return Problem(lambda: [decode_into(output, codes, scales)], [codes, scales])
