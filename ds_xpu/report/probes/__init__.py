"""The report's probes. `ds_xpu.commands.children` runs each in a child process."""

from pathlib import Path


def loaded_library(stem: str) -> str | None:
    """The file that the dynamic linker really chose."""
    mappings = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    return next((line.split(maxsplit=5)[-1] for line in mappings if f"/{stem}" in line), None)
