"""Turns the declarations in csrc/kernels/*.py into C++ headers, and packs their structs.

Both sides come from one layout, and the header asserts it. Nothing later would: Intel's GPU
driver accepts an argument of the wrong size in silence.
"""

import inspect
import struct
from collections.abc import Iterator
from functools import cache
from operator import attrgetter
from types import ModuleType
from typing import Any, NamedTuple

from ds_xpu.csrc.fields import Scalar

SUFFIX = ".declared.hpp"


class _Field(NamedTuple):
    path: str  # with dots, through nested structs
    scalar: Scalar
    offset: int


class Layout:
    """Where C++ puts a struct's scalars: each at the next multiple of its alignment."""

    def __init__(self, declared: type) -> None:
        self.fields: list[_Field] = []
        self.alignment = 1
        end = 0
        for name, annotation in inspect.get_annotations(declared).items():
            if scalar := _scalar_of(annotation):
                size = alignment = struct.calcsize(scalar.struct_code)
                members = [_Field(name, scalar, 0)]
            else:
                inner = layout_of(annotation)
                size, alignment = inner.size, inner.alignment
                members = [field._replace(path=f"{name}.{field.path}") for field in inner.fields]
            start = end + -end % alignment
            self.fields += [field._replace(offset=start + field.offset) for field in members]
            end, self.alignment = start + size, max(self.alignment, alignment)
        self.size: int = end + -end % self.alignment

        codes = "="
        for field in self.fields:
            codes += f"{field.offset - struct.calcsize(codes)}x{field.scalar.struct_code}"
        self._struct = struct.Struct(f"{codes}{self.size - struct.calcsize(codes)}x")
        self._read = attrgetter(*(field.path for field in self.fields))
        self._addresses = [at for at, field in enumerate(self.fields) if field.scalar.is_address]

    def pack(self, instance: Any) -> bytes:
        values = list(self._read(instance))
        for at in self._addresses:
            if not isinstance(memory := values[at], int):
                values[at] = 0 if memory is None else memory.data_ptr()
        return self._struct.pack(*values)


@cache
def layout_of(declared: type) -> Layout:
    return Layout(declared)


def _header_name(module_name: str) -> str:
    return f"{module_name.rpartition('.')[2]}{SUFFIX}"


def header(module: ModuleType) -> str:
    """The module's own constants and structs, in C++."""
    classes = [value for value in vars(module).values() if isinstance(value, type)]
    structs = [each for each in classes if issubclass(each, tuple)]
    imported = {_header_name(each.__module__) for each in structs} - {_header_name(module.__name__)}
    lines = ["#pragma once", "#include <cstddef>", "#include <cstdint>"]
    lines += [f'#include "{name}"' for name in sorted(imported)]
    for name, annotation in inspect.get_annotations(module).items():
        camel_case = "k" + name.title().replace("_", "")
        lines.append(f"constexpr {_cpp_type(annotation)} {camel_case}{{{vars(module)[name]!r}}};")
    for declared in structs:
        if declared.__module__ == module.__name__:
            lines += _struct_lines(declared)
    return "\n".join(lines) + "\n"


def _struct_lines(declared: type) -> Iterator[str]:
    name, layout = declared.__name__, layout_of(declared)
    yield f"struct {name} {{"
    for field_name, annotation in inspect.get_annotations(declared).items():
        yield f"  {_cpp_type(annotation)} {field_name};"
    yield "};"
    yield f"static_assert(sizeof({name}) == {layout.size});"
    for field in layout.fields:
        yield f"static_assert(offsetof({name}, {field.path}) == {field.offset});"


def _scalar_of(annotation: Any) -> Scalar | None:
    return getattr(annotation, "__metadata__", [None])[0]


def _cpp_type(annotation: Any) -> str:
    scalar = _scalar_of(annotation)
    return scalar.cpp_type if scalar else annotation.__name__
