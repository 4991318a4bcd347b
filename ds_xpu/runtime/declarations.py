"""Reads the structs and constants that the kernels mark DS_XPU_SHARED, and packs those structs.

Every build asserts that the compiler lays a struct out as it is packed here. Nothing later would:
Intel's GPU driver accepts an argument of the wrong size in silence.
"""

import re
import struct
from collections import namedtuple
from collections.abc import Iterator
from functools import cache
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

from ds_xpu.csrc import KERNEL_FILES

_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)
_STRUCT = re.compile(r"^DS_XPU_SHARED struct (\w+) \{(.*?)^\};", re.MULTILINE | re.DOTALL)
_FIELD = re.compile(r"^ +(\w+) (\w+);", re.MULTILINE)
_CONSTANT = re.compile(r"^DS_XPU_SHARED constexpr (\w+) k(\w+) = (\S+);", re.MULTILINE)
# Give an Address the tensor itself: the argument then keeps the memory alive until the launch.
_ADDRESS = "Address"
_STRUCT_CODES = {"int32_t": "i", "int64_t": "q", "uint32_t": "I", "uint64_t": "Q", "float": "f"}
_STRUCT_CODES[_ADDRESS] = "Q"


class _Field(NamedTuple):
    path: str  # with dots, through nested structs
    cpp_type: str
    offset: int


class Layout:
    """Where C++ puts a struct's scalars: each at the next multiple of its alignment."""

    def __init__(self, fields: list[tuple[str, str]], structs: dict[str, Any]) -> None:
        self.fields: list[_Field] = []
        self.alignment = 1
        end = 0
        for cpp_type, name in fields:
            if cpp_type in _STRUCT_CODES:
                size = alignment = struct.calcsize(_STRUCT_CODES[cpp_type])
                members = [_Field(name, cpp_type, 0)]
            else:
                inner = structs[cpp_type].layout
                size, alignment = inner.size, inner.alignment
                members = [field._replace(path=f"{name}.{field.path}") for field in inner.fields]
            start = end + -end % alignment
            self.fields += [field._replace(offset=start + field.offset) for field in members]
            end, self.alignment = start + size, max(self.alignment, alignment)
        self.size: int = end + -end % self.alignment

        codes = "="
        for field in self.fields:
            codes += f"{field.offset - struct.calcsize(codes)}x{_STRUCT_CODES[field.cpp_type]}"
        self._struct = struct.Struct(f"{codes}{self.size - struct.calcsize(codes)}x")
        self._read = attrgetter(*(field.path for field in self.fields))
        self._addresses = [at for at, each in enumerate(self.fields) if each.cpp_type == _ADDRESS]

    def pack(self, instance: Any) -> bytes:
        values = list(self._read(instance))
        for at in self._addresses:
            if not isinstance(memory := values[at], int):
                values[at] = 0 if memory is None else memory.data_ptr()
        return self._struct.pack(*values)


def declared(file: str) -> SimpleNamespace:
    """What `file` and its headers share. A struct is a named tuple, and kSomeName is SOME_NAME."""
    return SimpleNamespace(**declarations(file))


def includes(text: str) -> list[str]:
    return _INCLUDE.findall(text)


@cache
def declarations(file: str) -> dict[str, Any]:
    text = KERNEL_FILES[file].read_text()
    found = {name: each for header in includes(text) for name, each in declarations(header).items()}
    for cpp_type, name, literal in _CONSTANT.findall(text):
        found[re.sub(r"(?<=.)(?=[A-Z])", "_", name).upper()] = _value(cpp_type, literal)
    for name, body in _STRUCT.findall(text):
        fields = _FIELD.findall(body)
        found[name] = namedtuple(name, [field for _, field in fields], module=file)
        found[name].layout = Layout(fields, found)
    return found


def layout_assertions(file: str) -> Iterator[str]:
    for name, value in declarations(file).items():
        if isinstance(value, type):
            layout = vars(value)["layout"]
            yield f"static_assert(sizeof({name}) == {layout.size});\n"
            for field in layout.fields:
                yield f"static_assert(offsetof({name}, {field.path}) == {field.offset});\n"


def _value(cpp_type: str, literal: str) -> float:
    if cpp_type != "float":
        return int(literal, 0)
    number = literal.removesuffix("f")
    return float.fromhex(number) if number.startswith("0x") else float(number)
