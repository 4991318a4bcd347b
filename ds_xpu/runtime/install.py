"""Where the SYCL runtime is installed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from ds_xpu.runtime.errors import KernelError


@dataclass(frozen=True)
class Runtime:
    prefix: Path
    version: str
    library: Path

    @property
    def has_compiler(self) -> bool:
        """Wheels before 2026 lack the libraries that the built-in compiler needs."""
        generation = int(self.version.partition(".")[0])
        return generation >= 2026 and (self.library.parent / "libsycl-jit.so").exists()

    @contextmanager
    def cpu_device_visible(self) -> Iterator[None]:
        """Name the CPU driver while SYCL starts: the wheel's own .icd file holds a dead path."""
        driver = self.library.parent / "libintelocl.so"
        if "OCL_ICD_FILENAMES" in os.environ or not driver.exists():
            yield
            return
        os.environ["OCL_ICD_FILENAMES"] = str(driver)
        try:
            yield
        finally:
            del os.environ["OCL_ICD_FILENAMES"]


def find_runtime() -> Runtime:
    """The runtime that torch loads: its wheel, or a oneAPI toolkit for a torch built on site."""
    try:
        wheel = metadata.distribution("intel-sycl-rt")
    except metadata.PackageNotFoundError:
        return _toolkit_runtime()
    # The wheel's files are data, which goes to <prefix>/lib beside <prefix>/lib/python3.x.
    prefix = Path(str(wheel.locate_file(""))).resolve().parents[2]
    return _runtime_in(prefix, wheel.version)


def _toolkit_runtime() -> Runtime:
    if not os.environ.get("CMPLR_ROOT"):
        raise KernelError(
            "no SYCL runtime is installed. torch's XPU build brings one; without a GPU, "
            "install ds_xpu with its `host` extra"
        )
    prefix = Path(os.environ["CMPLR_ROOT"]).resolve()
    return _runtime_in(prefix, prefix.name if prefix.name[:4].isdecimal() else "0")


def _runtime_in(prefix: Path, version: str) -> Runtime:
    # The soname, since wheels copy each library under three names and only one may be loaded.
    libraries = sorted((prefix / "lib").glob("libsycl.so.[0-9]"))
    if not libraries:
        raise KernelError(f"the SYCL runtime {version} has no libsycl in {prefix / 'lib'}")
    return Runtime(prefix, version, libraries[-1])
