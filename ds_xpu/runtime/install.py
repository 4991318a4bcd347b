"""Where the SYCL runtime is installed."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from ds_xpu.runtime.errors import KernelError

# libsycl.so.9 is release 2026. Earlier wheels lack the libraries that the built-in compiler needs.
_FIRST_SONAME_WITH_COMPILER = 9
_MAPPED_LIBSYCL = re.compile(rb" (/.*/libsycl\.so[.\d]*)$", re.MULTILINE)


@dataclass(frozen=True)
class Runtime:
    prefix: Path
    version: str
    library: Path

    @property
    def identity(self) -> str:
        """Tells releases apart, even those of a site's build, whose version is unknown."""
        return f"{self.version} {self.library.name} {self.library.stat().st_size}"

    @property
    def has_compiler(self) -> bool:
        recent = _soname_number(self.library) >= _FIRST_SONAME_WITH_COMPILER
        return recent and self.library.with_name("libsycl-jit.so").exists()

    def cpu_device_variables(self) -> dict[str, str]:
        """Those that name the CPU driver: the wheel's own .icd file holds a dead path."""
        driver = self.library.with_name("libintelocl.so")
        return {"OCL_ICD_FILENAMES": str(driver)} if driver.exists() else {}

    @contextmanager
    def cpu_device_visible(self) -> Iterator[None]:
        """Name the CPU driver while SYCL starts, unless the user has named others."""
        added = {k: v for k, v in self.cpu_device_variables().items() if k not in os.environ}
        os.environ.update(added)
        try:
            yield
        finally:
            for name in added:
                del os.environ[name]


def active_runtime() -> Runtime:
    """The runtime that this process has loaded, or else the installed one.

    A torch built on site loads its own, and its queues mean nothing to any other.
    """
    mapped = _MAPPED_LIBSYCL.search(Path("/proc/self/maps").read_bytes())
    if not mapped:
        return find_runtime()
    loaded = Path(os.fsdecode(mapped[1]))
    with suppress(KernelError):
        if (installed := find_runtime()).library.resolve().parent == loaded.parent:
            return installed
    # Of the names of one library, the soname; of several libraries, the one that was loaded.
    names = [path for path in by_soname(loaded.parent, "libsycl") if path.resolve() == loaded]
    prefix = loaded.parents[1]
    return Runtime(prefix, _toolkit_version(prefix), names[0] if names else loaded)


def find_runtime() -> Runtime:
    """The installed runtime: torch's wheel, or a oneAPI toolkit for a torch built on site."""
    try:
        wheel = metadata.distribution("intel-sycl-rt")
    except metadata.PackageNotFoundError:
        return _toolkit_runtime()
    # The wheel's files are data, which goes to <prefix>/lib beside <prefix>/lib/python3.x.
    prefix = Path(str(wheel.locate_file(""))).resolve().parents[2]
    return _runtime_in(prefix, wheel.version)


def by_soname(folder: Path, stem: str) -> list[Path]:
    """The libraries that match `stem`, oldest first, each by the name that others link it by.

    Wheels copy each library under three names, and only one copy may be loaded.
    """
    named = (path for path in folder.glob(f"{stem}.so.*") if path.stem.endswith(".so"))
    libraries = (path for path in named if path.suffix[1:].isdecimal())
    return sorted(libraries, key=lambda path: (_soname_number(path), path))


def _soname_number(library: Path) -> int:
    return int(library.name.partition(".so.")[2].partition(".")[0] or 0)


def _toolkit_runtime() -> Runtime:
    if not os.environ.get("CMPLR_ROOT"):
        raise KernelError(
            "no SYCL runtime is installed. torch's XPU build brings one; without a GPU, "
            "install ds_xpu with its `host` extra"
        )
    prefix = Path(os.environ["CMPLR_ROOT"]).resolve()
    return _runtime_in(prefix, _toolkit_version(prefix))


def _toolkit_version(prefix: Path) -> str:
    return prefix.name if prefix.name[:4].isdecimal() else "0"


def _runtime_in(prefix: Path, version: str) -> Runtime:
    libraries = by_soname(prefix / "lib", "libsycl")
    if not libraries:
        raise KernelError(f"the SYCL runtime {version} has no libsycl in {prefix / 'lib'}")
    return Runtime(prefix, version, libraries[-1])
