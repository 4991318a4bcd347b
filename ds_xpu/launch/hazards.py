"""Settings that are known to break collectives on XPUs. They are the user's, and stay set."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

_ALLOCATOR = "PYTORCH_ALLOC_CONF"
_OTHER_ALLOCATORS = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")  # torch reads these too
_EXPANDABLE = re.compile(r"expandable_segments\s*:\s*true", re.IGNORECASE)
_MPI_ONLY = {"CCL_PROCESS_LAUNCHER": "pmix", "CCL_ATL_TRANSPORT": "mpi", "CCL_KVS_MODE": "mpi"}


class Hazard(NamedTuple):
    problem: str
    variables: list[str]  # unsetting these ends it

    @property
    def command(self) -> str:
        return f"unset {' '.join(self.variables)}"


def under_any_launcher(environ: Mapping[str, str]) -> Iterator[Hazard]:
    yield from of_allocator(environ)
    if hazard := no_providers(environ):
        yield hazard


def of_allocator(environ: Mapping[str, str]) -> Iterator[Hazard]:
    if _EXPANDABLE.search(environ.get(_ALLOCATOR, "")):
        yield Hazard(
            f"expandable_segments:True in {_ALLOCATOR} breaks oneCCL, with DEVICE_LOST, wrong sums "
            'or "invalid usm pointer type".',
            [_ALLOCATOR],
        )


def for_other_allocators(environ: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Each variable that asks CUDA or HIP for expandable segments, and its value without that."""
    for name in _OTHER_ALLOCATORS:
        if _EXPANDABLE.search(value := environ.get(name, "")):
            yield name, _EXPANDABLE.sub("expandable_segments:False", value)


def no_providers(environ: Mapping[str, str]) -> Hazard | None:
    if (path := environ.get("FI_PROVIDER_PATH")) and not providers_in(path):
        return Hazard(f"FI_PROVIDER_PATH={path} holds no libfabric provider.", ["FI_PROVIDER_PATH"])
    return None


def without_mpi(environ: Mapping[str, str]) -> Hazard | None:
    """What a site, such as Aurora, sets for `mpiexec`."""
    names = [name for name, value in _MPI_ONLY.items() if environ.get(name, "").lower() == value]
    if names in ([], ["CCL_KVS_MODE"]):  # which alone does nothing
        return None
    settings = " ".join(f"{name}={environ[name]}" for name in names)
    return Hazard(
        f"With {settings}, oneCCL starts only in ranks that MPI started, not in those of "
        "deepspeed or torchrun.",
        names,
    )


def providers_in(path: str) -> list[str]:
    return [file.name for folder in path.split(":") for file in Path(folder).glob("*-fi.so")]
