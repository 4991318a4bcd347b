from collections.abc import Iterator
from functools import partial

import torch

from ds_xpu.ops.cases import Case, Problem, Spread
from ds_xpu.ops.cases.quantize import GROUP_SIZES, codes_and_scales
from ds_xpu.ops.quantized_reduction import quantized_reduction

# They add up to a power of two, so the sum has the pieces' own codes.
_PIECE_SCALES = (1, 2, 5, 8)
_SHORT, _LONG = GROUP_SIZES["held"], GROUP_SIZES["streamed"]
# The kernel, and the input's and output's group sizes that lead to it.
_GROUP_SIZES = (
    ("held", _SHORT, _SHORT),
    ("striped", _LONG, _LONG),
    ("striped", _SHORT, _LONG),
    ("streamed", 16, 16),
    ("regrouped", 16, _SHORT),
)


def cases() -> Iterator[Case]:
    for bits in (8, 4):
        for strategy, size, out_size in _GROUP_SIZES:
            yield Case(
                f"quantized_reduction int{bits} /{size} /{out_size}",
                [f"quantized_reduction_int{bits}_{strategy}"],
                partial(_reduction, bits, size, out_size),
            )


def _reduction(bits: int, group_size: int, out_group_size: int, spread: Spread) -> Problem:
    codes, scales = map(spread, codes_and_scales(bits, group_size))
    pieces = len(_PIECE_SCALES)
    factors = torch.tensor(_PIECE_SCALES, dtype=torch.float32, device=scales.device)
    scales.view(pieces, -1).mul_(factors[:, None])
    out_groups = len(scales) // pieces * group_size // out_group_size
    reduce = partial(quantized_reduction, in_groups=len(scales), out_groups=out_groups)
    return Problem(partial(reduce, codes, scales, pieces=pieces, bits=bits), [codes, scales])
