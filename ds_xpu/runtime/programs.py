"""A program is one file of csrc/kernels in one layout, and builds to one SPIR-V module."""

from dataclasses import dataclass
from pathlib import Path

from ds_xpu.csrc import SOURCES
from ds_xpu.runtime.cache import fetch
from ds_xpu.runtime.compilers import find_compiler
from ds_xpu.runtime.launcher import launcher_path

KERNELS = SOURCES / "kernels"


@dataclass(frozen=True)
class Program:
    stem: str
    solo: bool  # the layout for CPUs: see kernel.hpp

    @property
    def name(self) -> str:
        return f"{self.stem}-{'cpu' if self.solo else 'gpu'}"

    @property
    def source(self) -> Path:
        return KERNELS / f"{self.stem}.cpp"

    @property
    def flags(self) -> list[str]:
        return ["-fno-sycl-instrument-device-code", *(["-DDS_XPU_SOLO"] if self.solo else [])]

    def inputs(self) -> list[str]:
        """All that the compiled program depends on."""
        sources = (self.source, *sorted(KERNELS.glob("*.hpp")))
        return [*(path.read_text() for path in sources), *self.flags]


PROGRAMS = tuple(
    Program(source.stem, solo) for source in sorted(KERNELS.glob("*.cpp")) for solo in (False, True)
)


def build(program: Program) -> bytes:
    """The program's SPIR-V. Caches all that a later run needs to load it, and needs no GPU."""
    launcher_path()

    def compile_to(output: Path) -> None:
        find_compiler().compile(program.source, program.flags, output)

    return fetch(f"{program.name}.spv", program.inputs(), compile_to).content
