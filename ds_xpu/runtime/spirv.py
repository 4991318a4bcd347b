"""Picks kernels out of a SPIR-V module.

A driver compiles every entry point of a module that it is given, and a job uses one or two.
"""

from array import array
from collections.abc import Iterator

from ds_xpu.runtime.errors import KernelError

SYMBOL_PREFIX = "__sycl_kernel_"

_HEADER_WORDS = 5
_ENTRY_POINT, _EXECUTION_MODE = 15, 16


def instructions(module: bytes) -> Iterator[tuple[int, "array[int]"]]:
    """Each instruction's opcode, and all its words."""
    words = array("I", module)
    at = _HEADER_WORDS
    while at < len(words):
        length, opcode = divmod(words[at], 1 << 16)
        yield opcode, words[at : at + length]
        at += length


def entry_points(module: bytes) -> dict[str, int]:
    """The id of each kernel, by its name in the source."""
    found = {}
    for opcode, words in instructions(module):
        if opcode == _ENTRY_POINT:
            symbol = words[3:].tobytes().partition(b"\0")[0].decode()
            found[symbol.removeprefix(SYMBOL_PREFIX)] = words[2]
    return found


def only_kernel(module: bytes, name: str) -> bytes:
    """The module with `name` as its one entry point, which makes the other kernels dead code."""
    wanted = entry_points(module).get(name)
    if wanted is None:
        raise KernelError(f"the compiled program has no kernel named {name}")
    kept = array("I", module[: 4 * _HEADER_WORDS])
    for opcode, words in instructions(module):
        about = {_ENTRY_POINT: 2, _EXECUTION_MODE: 1}.get(opcode)
        if about is None or words[about] == wanted:
            kept += words
    return kept.tobytes()
