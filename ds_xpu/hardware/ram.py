"""The host's memory, within the limits of this process's container or batch job."""

from collections.abc import Iterator
from pathlib import Path

import psutil

# For cgroups of version 2 and 1: the mount, and the names of the limit, the use and the file cache.
_VERSIONS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": (
        "sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
}


def total(root: Path = Path("/")) -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroups(root))])


def available(root: Path = Path("/")) -> int:
    left = (limit - used for limit, used in _cgroups(root))
    return min([psutil.virtual_memory().available, *left])


def _cgroups(root: Path) -> Iterator[tuple[int, int]]:
    """The limit of ours and of each above it, and what is in use there and cannot be dropped."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller not in _VERSIONS:
            continue
        mount, limit_name, use_name, cache_names = _VERSIONS[controller]
        own = Path(path.lstrip("/"))
        for folder in (root / mount / each for each in (own, *own.parents)):
            if (folder / limit_name).exists() and (limit := _number(folder / limit_name)):
                stat = folder / "memory.stat"
                facts = dict(map(str.split, stat.read_text().splitlines())) if stat.exists() else {}
                cache = sum(int(facts.get(name, 0)) for name in cache_names)
                yield limit, _number(folder / use_name) - cache


def _number(path: Path) -> int:
    text = path.read_text().strip()
    return int(text) if text.isdigit() else 0  # "max" is no limit
