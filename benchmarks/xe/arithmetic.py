"""What Xe's arithmetic instructions compute in one lane. Results are wrapped when written."""

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy

Lane = Callable[..., Any]

CONDITIONS: dict[str, Lane] = {
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "eo": lambda result, _: result == 0 or not math.isfinite(result),  # needs no refining
}
_PLAIN: dict[str, Lane] = {
    "mov": lambda a: a,
    "add": operator.add,
    "add3": lambda a, b, c: a + b + c,
    "addc": operator.add,
    "subb": operator.sub,
    "avg": lambda a, b: a + b + 1 >> 1,
    "mul": operator.mul,
    "macl": operator.mul,
    "mach": lambda a, b: a * b >> 32,
    "mad": lambda a, b, c: a + b * c,
    "madm": lambda a, b, c: a + b * c,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "lzd": lambda a: 32 - (a % (1 << 32)).bit_length(),
    "rnde": numpy.rint,
    "rndd": numpy.floor,
    "rndu": numpy.ceil,
    "rndz": numpy.trunc,
    "frc": lambda a: a - numpy.floor(a),
    "math.inv": lambda a: numpy.divide(1, a),
    "math.invm": numpy.divide,
    "math.sqt": numpy.sqrt,
    "math.rsqt": lambda a: 1 / numpy.sqrt(a),
    "math.rsqtm": lambda a: 1 / numpy.sqrt(a) if 0 < a < math.inf else numpy.sqrt(a),
    "math.exp": numpy.exp2,
    "math.log": numpy.log2,
}
# What these leave in the accumulator, for the instruction that follows.
CARRIES: dict[str, Lane] = {
    "addc": lambda a, b: a + b >> 32,
    "subb": lambda a, b: int(a < b),
    "mach": operator.mul,
}


def lane_function(opcode: str, function: str, source_bits: int, result_bits: int) -> Lane:
    bits = max(source_bits, result_bits, 32)
    if opcode == "bfn":
        return lambda *sources: _by_truth_table(int(function, 0), sources)
    shifts: dict[str, Lane] = {
        "shl": lambda a, count: a << count % bits,
        "asr": lambda a, count: a >> count % bits,
        "shr": lambda a, count: a % (1 << source_bits) >> count % bits,
        "rol": lambda a, count: (a % (1 << bits) * ((1 << bits) + 1)) >> -count % bits,
        "ror": lambda a, count: (a % (1 << bits) * ((1 << bits) + 1)) >> count % bits,
    }
    name = f"{opcode}.{function}" if function else opcode
    if name not in shifts and name not in _PLAIN:
        raise NotImplementedError(f"add the instruction {name} to {__file__}")
    return shifts.get(name) or _PLAIN[name]


def _by_truth_table(table: int, sources: tuple[int, ...]) -> int:
    rows = (
        reduce(operator.and_, (s if row >> i & 1 else ~s for i, s in enumerate(sources)))
        for row in range(8)
        if table >> row & 1
    )
    return reduce(operator.or_, rows, 0)
