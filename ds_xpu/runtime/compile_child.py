"""The runtime's built-in compiler as a command: LAUNCHER SOURCE OUTPUT [FLAG ...].

A process of its own keeps a second LLVM, and any crash of it, out of the training process. It
imports only the standard library, so it does not depend on how its parent found ds_xpu.
"""

import os
import sys
from ctypes import CDLL, c_char_p, c_int64


def main(launcher: str, source: str, output: str, *flags: str) -> None:
    compile_source = CDLL(launcher).compile_source
    compile_source.restype = c_char_p
    options = (c_char_p * len(flags))(*map(os.fsencode, flags))
    with open(source, "rb") as file:
        error = compile_source(file.read(), options, c_int64(len(flags)), os.fsencode(output))
    if error is not None:
        sys.exit(error.decode(errors="replace"))


if __name__ == "__main__":
    main(*sys.argv[1:])
