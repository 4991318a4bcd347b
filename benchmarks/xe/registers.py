"""A hardware thread's registers, and the operands that name parts of them."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy

_TYPES = {
    **{"b": "i1", "w": "i2", "d": "i4", "q": "i8", "hf": "f2", "f": "f4"},
    **{"ub": "u1", "uw": "u2", "ud": "u4", "uq": "u8"},
}
# Where each file starts, in registers. The last three only have to swallow writes.
_FILES = {"r": 0, "acc": 256, "a": 272, "f": 273, "null": 274, "cr": 280, "sr": 281}
_REGISTER = re.compile(
    r"""(?P<modifiers>[-~]?(?:\(abs\)|\(sat\))?)
        (?:r\[a0\.(?P<pointer>\d+)(?:,(?P<displacement>-?\w+))?\]
          |(?P<file>r|acc|a|f|null|cr|sr)(?P<number>\d*)(?:\.(?P<part>\d+)|\.\w*mme\d?)?)
        (?:<(?P<region>[\d;,]+)>)?:(?P<type>\w+)""",
    re.VERBOSE,
)


class Operand(NamedTuple):
    dtype: "numpy.dtype[Any]"
    modifiers: str = ""
    offsets: Sequence[int] = ()  # in bytes, for each lane
    pointers: Sequence[int] = ()  # for each lane, the address register to add, if indirect
    constants: Sequence[Any] = ()

    def as_bits(self) -> "Operand":
        """For a move, which must leave a NaN's bits as they are."""
        bits = numpy.dtype(f"u{self.dtype.itemsize}")
        constants = numpy.array(self.constants, self.dtype).view(bits).tolist()
        return self._replace(dtype=bits, constants=constants)


class Registers:
    def __init__(self, register_bytes: int) -> None:
        self.size = register_bytes
        self.bytes = bytearray(register_bytes * (max(_FILES.values()) + 1))

    def operand(self, text: str, lanes: int) -> Operand:
        return _operand(text, lanes, self.size)

    def start_of(self, name: str) -> int:
        """The byte at which `r12` or `r12:4` starts."""
        return self.operand(f"{name.partition(':')[0]}:ub", 1).offsets[0]

    def read(self, operand: Operand) -> list[Any]:
        values = list(operand.constants) or self._view(operand)[self._indices(operand)].tolist()
        if "abs" in operand.modifiers:
            values = list(map(abs, values))
        if "-" in operand.modifiers:
            return [-value for value in values]
        return [~value for value in values] if "~" in operand.modifiers else values

    def write(self, operand: Operand, values: Sequence[Any], enabled: Sequence[bool]) -> None:
        view, saturates = self._view(operand), "sat" in operand.modifiers
        if operand.dtype.kind == "f":
            stored = numpy.clip(values, 0, 1) if saturates else numpy.array(values, float)
        else:
            limits = numpy.iinfo(operand.dtype)
            if saturates or any(isinstance(value, float) for value in values):
                values = [int(min(max(v, limits.min), limits.max)) if v == v else 0 for v in values]
            stored = numpy.array([value % (1 << limits.bits) for value in values], numpy.uint64)
        view[numpy.array(self._indices(operand))[enabled]] = stored.astype(view.dtype)[enabled]

    def flag(self, name: str) -> int:
        return self.read(self.operand(f"{name}:uw", 1))[0]

    def set_flag(self, name: str, bits: int) -> None:
        self.write(self.operand(f"{name}:uw", 1), [bits], [True])

    def _view(self, operand: Operand) -> Any:
        return numpy.frombuffer(self.bytes, operand.dtype)

    def _indices(self, operand: Operand) -> list[int]:
        offsets = operand.offsets
        if operand.pointers:
            bases = self.read(self.operand("a0.0:uw", 16))
            offsets = [bases[p] + at for p, at in zip(operand.pointers, offsets, strict=True)]
        return [offset % len(self.bytes) // operand.dtype.itemsize for offset in offsets]


@cache
def _operand(text: str, lanes: int, register_bytes: int) -> Operand:
    match = _REGISTER.fullmatch(text)
    if not match:
        return _constant(text, lanes)
    dtype = numpy.dtype(_TYPES[match["type"]])
    region = match["region"] or "1"
    steps = [dtype.itemsize * step for step in _steps(region, lanes)]
    if match["pointer"]:
        # A region with no vertical stride takes each row's address from a register of its own.
        width = int(region.partition(",")[0]) if "," in region and ";" not in region else lanes
        pointers = [int(match["pointer"]) + lane // width for lane in range(lanes)]
        start = int(match["displacement"] or "0", 0)
        return Operand(dtype, match["modifiers"], [start + step for step in steps], pointers)
    start = _FILES[match["file"]] * register_bytes + int(match["part"] or 0) * dtype.itemsize
    start += int(match["number"] or 0) * (4 if match["file"] == "f" else register_bytes)
    return Operand(dtype, match["modifiers"], [start + step for step in steps])


def _steps(region: str, lanes: int) -> list[int]:
    """A region is <vertical stride; width, horizontal stride>, of which parts may be left out."""
    numbers = [int(number) for number in re.split("[;,]", region)]
    if len(numbers) == 1:
        numbers = [0, lanes, *numbers]
    elif ";" not in region:
        numbers = [0, *numbers]
    elif len(numbers) == 2:
        numbers.insert(1, max(numbers[0] // numbers[1], 1) if numbers[1] else 1)
    vertical, width, horizontal = numbers
    return [lane // width * vertical + lane % width * horizontal for lane in range(lanes)]


def _constant(text: str, lanes: int) -> Operand:
    literal, _, type_name = text.rpartition(":")
    if type_name in ("v", "uv"):  # eight nibbles
        nibbles = [int(literal, 0) >> 4 * (lane % 8) & 15 for lane in range(lanes)]
        signed = [nibble - 16 * (type_name == "v" and nibble > 7) for nibble in nibbles]
        return Operand(numpy.dtype("i2"), constants=signed)
    dtype = numpy.dtype(_TYPES[type_name])
    if nan := re.fullmatch(r"(-?)([qs])nan\((\w+)\)", literal):
        mantissa_bits = numpy.finfo(dtype).nmant
        bits = numpy.array(f"{nan[1]}inf", dtype).view(f"u{dtype.itemsize}").item()
        literal = hex(bits | (nan[2] == "q") << mantissa_bits - 1 | int(nan[3], 0))
    if dtype.kind == "f" and not literal.startswith("0x"):
        return Operand(dtype, constants=[dtype.type(literal)] * lanes)
    raw = (int(literal, 0) % (1 << 8 * dtype.itemsize)).to_bytes(dtype.itemsize, "little")
    value = numpy.frombuffer(raw, dtype)[0]
    return Operand(dtype, constants=[value if dtype.kind == "f" else value.item()] * lanes)
