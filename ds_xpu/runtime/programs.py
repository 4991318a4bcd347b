"""A program is one file of csrc/kernels in one layout, and builds to one SPIR-V module."""

import re
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType

from ds_xpu.csrc import SOURCES
from ds_xpu.runtime import declarations
from ds_xpu.runtime.cache import fetch
from ds_xpu.runtime.compilers import compiler_inputs, find_compiler, icpx_release
from ds_xpu.runtime.launcher import launcher_file

KERNELS = SOURCES / "kernels"
_OWN_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)


@dataclass(frozen=True)
class Program:
    stem: str
    cpu_layout: bool  # see kernel.hpp

    @property
    def name(self) -> str:
        return f"{self.stem}-{'cpu' if self.cpu_layout else 'gpu'}"

    @property
    def source(self) -> Path:
        return KERNELS / f"{self.stem}.cpp"

    @property
    def flags(self) -> list[str]:
        layout = ["-DDS_XPU_CPU_LAYOUT"] if self.cpu_layout else []
        return ["-fno-sycl-instrument-device-code", *layout]

    @property
    def arguments_type(self) -> type:
        """The struct that each of the program's kernels takes."""
        return _declarations(self.stem).Arguments

    def files(self) -> dict[str, str]:
        """The text of the source and of each header of ours that it reaches, by file name."""
        found: dict[str, str] = {}
        waiting = [self.source.name]
        while waiting:
            if (name := waiting.pop()) not in found:
                found[name] = _text_of(name)
                waiting += _OWN_INCLUDE.findall(found[name])
        return found

    def inputs(self) -> list[str]:
        """All that the compiled program depends on."""
        return [*self.files().values(), *self.flags]

    def write_files(self, folder: Path) -> Path:
        """Puts all that a compiler needs into `folder`, and returns the source's path there."""
        for name, text in self.files().items():
            (folder / name).write_text(text)
        return folder / self.source.name


def _declarations(stem: str) -> ModuleType:
    return import_module(f"ds_xpu.csrc.kernels.{stem}")


def _text_of(name: str) -> str:
    if name.endswith(declarations.SUFFIX):
        return declarations.header(_declarations(name.removesuffix(declarations.SUFFIX)))
    return (KERNELS / name).read_text()


PROGRAMS = tuple(
    Program(source.stem, cpu_layout)
    for source in sorted(KERNELS.glob("*.cpp"))
    for cpu_layout in (False, True)
)


def build(program: Program) -> bytes:
    """The program's SPIR-V. Caches all that a later run needs to load it, and needs no GPU."""
    launcher_file()

    def compile_to(output: Path) -> None:
        find_compiler().compile(program.write_files(output.parent), program.flags, output)

    inputs = [*program.inputs(), *compiler_inputs()]
    return fetch(f"{program.name}.spv", inputs, compile_to, maker=icpx_release())
