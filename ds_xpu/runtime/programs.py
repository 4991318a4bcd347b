"""A program is one op's file of kernels in one layout, and builds to one SPIR-V module."""

import re
from dataclasses import dataclass
from pathlib import Path

from ds_xpu.csrc import KERNEL_FILES
from ds_xpu.runtime import declarations
from ds_xpu.runtime.cache import fetch
from ds_xpu.runtime.compilers import compiler_inputs, find_compiler, icpx_release
from ds_xpu.runtime.launcher import launcher_file


@dataclass(frozen=True)
class Program:
    stem: str
    cpu_layout: bool  # see kernel.hpp

    @property
    def name(self) -> str:
        return f"{self.stem}-{'cpu' if self.cpu_layout else 'gpu'}"

    @property
    def source(self) -> Path:
        return KERNEL_FILES[f"{self.stem}.cpp"]

    @property
    def flags(self) -> list[str]:
        layout = ["-DDS_XPU_CPU_LAYOUT"] if self.cpu_layout else []
        return ["-fno-sycl-instrument-device-code", *layout]

    def arguments_type(self, kernel: str) -> type:
        """The struct that a kernel takes: `Arguments`, unless its declaration names another."""
        named = re.search(rf"DS_XPU_KERNEL_TAKING\((\w+), {kernel},", self.source.read_text())
        return declarations.declarations(self.source.name)[named[1] if named else "Arguments"]

    def files(self) -> dict[str, str]:
        """The text of the source and of each header of ours that it reaches, by file name."""
        found: dict[str, str] = {}
        waiting = [self.source.name]
        while waiting:
            if (name := waiting.pop()) not in found:
                found[name] = KERNEL_FILES[name].read_text()
                waiting += declarations.includes(found[name])
        found[self.source.name] += "".join(declarations.layout_assertions(self.source.name))
        return found

    def inputs(self) -> list[str]:
        """All that the compiled program depends on."""
        return [*self.files().values(), *self.flags]

    def write_files(self, folder: Path) -> Path:
        """Puts all that a compiler needs into `folder`, and returns the source's path there."""
        for name, text in self.files().items():
            (folder / name).write_text(text)
        return folder / self.source.name


PROGRAMS = tuple(
    Program(source.stem, cpu_layout)
    for source in KERNEL_FILES.values()
    if source.suffix == ".cpp"
    for cpu_layout in (False, True)
)


def build(program: Program) -> bytes:
    """The program's SPIR-V. Caches all that a later run needs to load it, and needs no GPU."""
    launcher_file()

    def compile_to(output: Path) -> None:
        find_compiler().compile(program.write_files(output.parent), program.flags, output)

    inputs = [*program.inputs(), *compiler_inputs()]
    return fetch(f"{program.name}.spv", inputs, compile_to, maker=icpx_release())
