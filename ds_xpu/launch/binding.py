"""Sharing a node's cores among its ranks."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from ds_xpu.hardware import devices, masks, pci

Cpus = frozenset[int]


def allowed_cpus() -> Cpus:
    return frozenset(psutil.Process().cpu_affinity())


def pinned_by_launcher(local_size: int) -> bool:
    """Whether this rank's CPU set is already its own share, as under `srun --cpus-per-task`."""
    parent = psutil.Process().parent()
    return parent is not None and len(allowed_cpus()) * local_size <= len(parent.cpu_affinity())


def fair_thread_count(local_size: int) -> int:
    sharers = 1 if pinned_by_launcher(local_size) else local_size
    return max(1, len(allowed_cpus()) // sharers)


def cpus_near_xpus(gpus: Sequence[pci.Gpu]) -> list[Cpus]:
    """For each device that this process sees on these cards, the CPUs next to it."""
    cards = [gpu for gpu in gpus if gpu.discrete] or gpus
    mode = masks.hierarchy(os.environ, cards)
    by_number = [gpu for gpu in cards for _ in range(1 if mode == "COMPOSITE" else gpu.tiles)]
    entries = devices.visible(mode, [gpu.tiles for gpu in cards])
    return [by_number[int(entry.partition(".")[0])].local_cpus for entry in entries]


def reachable_gpus() -> list[pci.Gpu]:
    """Level Zero numbers only the cards that it can open, and schedulers deny the others."""
    return [gpu for gpu in pci.intel_gpus() if _opens(Path("/dev/dri", gpu.render_node or "none"))]


def share(near: Sequence[Cpus], index: int, allowed: Cpus, sysfs: Path = pci.SYSFS) -> Cpus:
    """Rank `index`'s CPUs, where `near` holds the CPUs next to each rank's device.

    Ranks with the same neighbours split them, in whole cores. A rank that is allowed none of its
    neighbours takes from all that it is allowed.
    """
    pools = [cpus & allowed or allowed for cpus in near]
    pool = pools[index]
    cores = sorted({_siblings(cpu, sysfs) & pool for cpu in pool}, key=min)
    position, sharers = pools[:index].count(pool), pools.count(pool)
    start, stop = (len(cores) * edge // sharers for edge in (position, position + 1))
    return frozenset().union(*cores[start : max(stop, start + 1)])


def bind(cpus: Cpus) -> None:
    # Affinity belongs to each thread, and torch's libraries have started some by now.
    for thread in psutil.Process().threads():
        with suppress(ProcessLookupError):
            os.sched_setaffinity(thread.id, cpus)


def _siblings(cpu: int, sysfs: Path) -> Cpus:
    listing = sysfs / f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
    return pci.parse_cpu_list(listing.read_text()) if listing.exists() else frozenset([cpu])


def _opens(node: Path) -> bool:
    try:
        os.close(os.open(node, os.O_RDWR))
    except OSError:
        return False
    return True
