"""The runtime's built-in compiler as a command: LAUNCHER SOURCE OUTPUT [FLAG ...].

A process of its own keeps a second LLVM, and any crash of it, out of the training process.
"""

import os
import sys
from ctypes import c_char_p
from pathlib import Path

from ds_xpu.runtime.errors import KernelError
from ds_xpu.runtime.install import find_runtime
from ds_xpu.runtime.launcher import bind


def main(launcher: str, source: str, output: str, *flags: str) -> None:
    options = (c_char_p * len(flags))(*map(os.fsencode, flags))
    with find_runtime().cpu_device_visible():
        library = bind(Path(launcher))
        library.compile_source(Path(source).read_bytes(), options, len(flags), os.fsencode(output))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except KernelError as error:
        sys.exit(str(error))
