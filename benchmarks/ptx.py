"""Builds the product's kernels to PTX: `python -m benchmarks.ptx [STEM ...]`, with icpx on PATH.

This needs no GPU, so it can run on another machine than the benchmark does.
"""

import hashlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from ds_xpu.runtime.compilers import ICPX_FLAGS
from ds_xpu.runtime.programs import PROGRAMS, Program

_TARGET = ("-fsycl-targets=nvptx64-nvidia-cuda", "-Xsycl-target-backend", "--cuda-gpu-arch=sm_90")
_WARP = "-DDS_XPU_SUB_GROUP_SIZE=32"


def modules(program: Program) -> list[str]:
    """The program's PTX. icpx puts the kernels that use fp16 in a module of their own."""
    key = hashlib.sha256("\0".join(program.inputs()).encode()).hexdigest()[:12]
    folder = Path(os.environ.get("DS_XPU_PTX", "build/ptx"), f"{program.stem}-{key}")
    if not folder.exists():
        texts = _compile(program)
        folder.mkdir(parents=True)
        for index, text in enumerate(texts):
            (folder / f"{index}.ptx").write_text(text)
    return [path.read_text() for path in sorted(folder.glob("*.ptx"))]


def _compile(program: Program) -> list[str]:
    flags = [*ICPX_FLAGS, *program.flags, *_TARGET, _WARP, "-w", "-shared", "-fPIC", "-save-temps"]
    with tempfile.TemporaryDirectory() as scratch:
        # Its status is ignored: with CUDA 13 it fails at the fatbinary, after the PTX is written.
        source = program.write_files(Path(scratch))
        finished = subprocess.run(
            ["icpx", *flags, source], cwd=scratch, capture_output=True, text=True
        )
        texts = [path.read_text() for path in Path(scratch).glob("*nvptx*.s")]
    if not (found := [text for text in texts if ".entry" in text]):
        raise RuntimeError(f"icpx made no PTX from {program.source}:\n{finished.stderr}")
    return found


if __name__ == "__main__":
    for program in PROGRAMS:
        if not program.cpu_layout and program.stem in (sys.argv[1:] or [program.stem]):
            print(program.stem, len(modules(program)), "modules")
