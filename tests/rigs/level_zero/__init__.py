"""Drivers that list made-up GPUs, for Intel's real loaders and SYCL runtime to load.

They run nothing, so they show what the stack finds, never that a GPU computes. They do what
Intel's own driver (`gpu_driver`) cannot without hardware: mix models, give PCI addresses and UUIDs
that outlast a mask, answer OpenCL, crash and hang.
"""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from tests.rigs.tools import TOOLS, require_path, require_program

_HERE = Path(__file__).parent
_INSTALLER = ".ci/install-report.sh"


@dataclass(frozen=True)
class Card:
    name: str
    id: int
    gib: int  # of each tile
    kernel_driver: str | None
    tiles: int = 1
    fp64: bool = True
    integrated: bool = False
    bar: int = 16 << 30
    bus: int = 0

    @property
    def address(self):
        return "0000:00:02.0" if self.integrated else f"0000:{self.bus:02x}:00.0"


MAX_1550 = Card("Intel(R) Data Center GPU Max 1550", 0x0BD6, 64, "i915", tiles=2)
A770 = Card("Intel(R) Arc(TM) A770 Graphics", 0x56A0, 16, "i915", fp64=False)
B60 = Card("Intel(R) Arc(TM) Pro B60 Graphics", 0xE211, 24, "xe")
METEOR_LAKE = Card("Intel(R) Arc(TM) Graphics", 0x7D55, 8, "i915", integrated=True)


def build_drivers(folder):
    """Leaves libze_test.so in `folder`, and vendors/ with an OpenCL driver's .icd file."""
    headers = require_path("/usr/include/level_zero", _INSTALLER)
    compiler = [require_program("gcc", "gcc"), "-shared", "-fPIC"]

    # Debian's loader refuses a driver that lacks any of its tables.
    declarations = "".join(header.read_text() for header in headers.glob("ze*_ddi.h"))
    tables = sorted(set(re.findall(r"\bze[st]?Get\w+ProcAddrTable", declarations)))
    empty_tables = folder / "empty_tables.c"
    empty_tables.write_text(
        "".join(f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n" for name in tables)
    )
    sources = {
        "libze_test.so": [_HERE / "level_zero_driver.c", empty_tables],
        "libcl_test.so": [_HERE / "opencl_driver.c"],
    }
    for library, files in sources.items():
        subprocess.run([*compiler, *files, "-o", folder / library], check=True)
    (folder / "vendors").mkdir()
    (folder / "vendors/test.icd").write_text(f"{folder / 'libcl_test.so'}\n")
    return folder


def environment(drivers, cards):
    """Variables under which conda-forge's recent loader finds `cards`."""
    return {
        "LD_LIBRARY_PATH": str(require_path(TOOLS / "level-zero/lib", _INSTALLER)),
        "ZE_ENABLE_ALT_DRIVERS": str(drivers / "libze_test.so"),
        "OCL_ICD_VENDORS": str(drivers / "vendors"),
        "TEST_GPUS": "".join(
            f"{c.id:x},{c.bus:x},{c.tiles},{c.gib},{c.fp64:d},{c.integrated:d},{c.name};"
            for c in cards
        ),
    }
