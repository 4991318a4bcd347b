"""C++ and SYCL sources, compiled on first use."""

from pathlib import Path

SOURCES = Path(__file__).parent
