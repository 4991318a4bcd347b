"""C++ and SYCL sources, compiled on first use.

Each STEM.cpp in a folder here holds one op's kernels, and the headers are shared. File names are
unique, and a build puts all that it needs into one folder, so an #include names no folder.
"""

from pathlib import Path

SOURCES = Path(__file__).parent
KERNEL_FILES = {path.name: path for path in sorted(SOURCES.glob("*/*.?pp"))}
