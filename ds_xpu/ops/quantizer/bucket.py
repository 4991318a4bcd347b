"""ZeRO's buckets as codes: 8 bits for values, and 4 for the change of a weight.

A row of the wire holds its codes, their scales, and `spare` words for the caller, all as int32:
oneCCL's fast path has not always taken bytes. Only ZeRO calls these, so they check little.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ds_xpu.ops.core.cases import PATTERN_LENGTH, Case, Problem, Spread, cases_for, positions
from ds_xpu.ops.core.checks import FLOAT_NAMES
from ds_xpu.ops.core.dispatch import run
from ds_xpu.ops.core.library import off_dispatcher
from ds_xpu.ops.core.pieces import Piece, joined, pieces_table, size_of
from ds_xpu.ops.quantizer.groups import divisor
from ds_xpu.runtime import kernels
from ds_xpu.runtime.declarations import declared

_CPP = declared("bucket.cpp")
GROUP = _CPP.BUCKET_GROUP
_CPU_CHUNK = 16384
_DIFFERENCES = [(torch.float32, dtype) for dtype in FLOAT_NAMES] + [(torch.bfloat16,) * 2]


def words_in_a_row(size: int, bits: int) -> int:
    """Rounded up, so that every row starts on 16 bytes."""
    return -(-_groups(size) * (GROUP * bits // 32 + 1) // 4) * 4


@off_dispatcher
def encode(rows: Sequence[Sequence[Piece]], size: int, like: Tensor, spare: int = 0) -> Tensor:
    """Each row's pieces make `size` elements, with the type and device of `like`."""
    wire = like.new_empty(len(rows), words_in_a_row(size, 8) + spare, dtype=torch.int32)
    pieces = list(chain(*([*row, _groups(size) * GROUP - size] for row in rows)))

    def launch() -> None:
        place, work_groups = _rows(wire, size)
        flat = _CPP.Flat(
            size=sum(map(size_of, pieces)),
            pieces=pieces_table(wire.device, pieces),
            copy=None,
            copy_size=0,
            copy_type=0,
            piece_count=len(pieces) + 1,
            chunk_size=place.chunk_size,
            grad_scale=1.0,
        )
        name = f"encode_{FLOAT_NAMES[like.dtype]}"
        _launch(wire, name, _CPP.Arguments(rows=place, flat=flat), len(rows) * work_groups)

    run(launch, lambda: _write_codes(wire, joined(pieces, like).view(len(rows), -1).float(), 8))
    return wire


@off_dispatcher
def encode_difference(wanted: Tensor, current: Tensor, spare: int = 0) -> Tensor:
    """One row, of what must be added to `current`."""
    size = len(current)
    if (wanted.dtype, current.dtype) not in _DIFFERENCES:
        wanted = wanted.float()
    wire = current.new_empty(1, words_in_a_row(size, 4) + spare, dtype=torch.int32)

    def launch() -> None:
        place, work_groups = _rows(wire, size)
        name = f"difference_{FLOAT_NAMES[wanted.dtype]}_{FLOAT_NAMES[current.dtype]}"
        arguments = _CPP.DifferenceArguments(rows=place, wanted=wanted, current=current, size=size)
        _launch(wire, name, arguments, work_groups)

    def fallback() -> None:
        _write_codes(wire, pad(wanted.float() - current.float(), (0, -size % GROUP))[None], 4)

    run(launch, fallback)
    return wire


@off_dispatcher
def decode(wire: Tensor, output: Tensor, bits: int) -> None:
    """Writes 8-bit rows to the output's, or their mean if it has one. Adds 4-bit rows to them."""
    size, terms = output.shape[1], len(wire) // len(output)

    def launch() -> None:
        place, work_groups = _rows(wire, size)
        arguments = _CPP.DecodeArguments(
            rows=place,
            output=output,
            output_pitch=output.stride(0),
            size=size,
            terms=terms,
            factor=1 / terms,
        )
        name = f"decode{bits}_{FLOAT_NAMES[output.dtype]}"
        _launch(wire, name, arguments, len(output) * work_groups)

    def fallback() -> None:
        values = _read_codes(wire, size, bits).view(terms, *output.shape).mean(0)
        output.copy_(values + output if bits == 4 else values)

    run(launch, fallback)


def _groups(size: int) -> int:
    return -(-size // GROUP)


def _rows(wire: Tensor, size: int) -> tuple[Any, int]:
    """The kernels' view of the wire, and the work-groups for each row."""
    geometry, width = kernels.geometry(wire.device), _groups(size) * GROUP
    chunk = geometry.items * _CPP.BUCKET_PACKS * _CPP.GPU_CODES_PER_PACK
    chunk = _CPU_CHUNK if geometry.cpu_layout else chunk
    chunks = -(-width // chunk)
    pitch = wire.stride(0) * wire.itemsize
    rows = _CPP.Rows(
        start=wire, pitch=pitch, width=width, chunks_in_a_row=divisor(chunks), chunk_size=chunk
    )
    return rows, chunks


def _launch(wire: Tensor, name: str, arguments: Any, work_groups: int) -> None:
    kernel = kernels.load(wire.device, "bucket", f"bucket_{name}")
    kernel.launch(arguments, work_groups, kernels.geometry(wire.device).items)


def _parts(wire: Tensor, size: int, bits: int) -> tuple[Tensor, Tensor]:
    words = _groups(size) * GROUP * bits // 32
    scales = wire[:, words : words + _groups(size)].view(torch.float32)
    return wire[:, :words].view(torch.int8), scales


def _write_codes(wire: Tensor, values: Tensor, bits: int) -> None:
    codes, scales = _parts(wire, values.shape[1], bits)
    groups = values.view(len(values), -1, GROUP)
    step = groups.abs().amax(2) * (1 / (2 ** (bits - 1) - 1))
    scales.copy_(step.clamp_(min=_CPP.SMALLEST_SCALE))
    found = (groups * (1 / step[..., None])).nan_to_num_().round_().to(torch.int8).flatten(1)
    codes.copy_(found if bits == 8 else found[:, ::2] << 4 | found[:, 1::2] & 15)


def _read_codes(wire: Tensor, size: int, bits: int) -> Tensor:
    codes, scales = _parts(wire, size, bits)
    if bits == 4:
        codes = torch.stack([codes >> 4, codes << 4 >> 4], 2)
    return (codes.reshape(len(wire), -1, GROUP) * scales[..., None]).flatten(1)[:, :size]


@cases_for("bucket")
def _cases() -> Iterator[Case]:
    for dtype, name in FLOAT_NAMES.items():
        names = [f"bucket_encode_{name}", f"bucket_decode8_{name}"]
        yield Case(f"bucket {name}", names, partial(_values_problem, dtype))
    for dtypes in _DIFFERENCES:
        first, second = map(FLOAT_NAMES.__getitem__, dtypes)
        names = [f"bucket_difference_{first}_{second}", f"bucket_decode4_{second}"]
        yield Case(f"bucket {first} {second}", names, partial(_difference_problem, *dtypes))


def _whole_numbers(most: int) -> Tensor:
    """Every group holds `most`, so each value has a code of its own and none is near a tie."""
    return torch.where(positions() % GROUP == 5, most, positions() * 3 % (2 * most) - most)


def _values_problem(dtype: torch.dtype, spread: Spread) -> Problem:
    x = spread(_whole_numbers(127).to(dtype))
    rows = [[row[:PATTERN_LENGTH], row[PATTERN_LENGTH:]] for row in x.view(2, -1)]

    def round_trip() -> list[Tensor]:
        output = torch.empty_like(x)
        decode(encode(rows, len(x) // 2, x), output.view(2, -1), 8)
        return [output]

    return Problem(round_trip, [x])


def _difference_problem(wanted_type: torch.dtype, dtype: torch.dtype, spread: Spread) -> Problem:
    wanted = spread((_whole_numbers(7) + 20).to(wanted_type))
    current = torch.full_like(wanted, 20, dtype=dtype)

    def catch_up() -> list[Tensor]:
        decode(encode_difference(wanted, current), current[None], 4)
        return [current]

    return Problem(catch_up, [wanted, current])
