"""A bound on the whole weights that DeepSpeed's own ZeRO-3 holds, in elements."""

from ds_xpu.zero.footprint.settings import PassSettings
from ds_xpu.zero.footprint.timeline import Timeline


def most_gathered(timeline: Timeline, passes: PassSettings) -> int:
    limits, sizes = passes.limits, timeline.sizes
    persistent = sum(size for size in sizes if size <= passes.persistence_threshold)
    # A weight stays if it is used again within the reuse distance, and the later ones run twice.
    kept = min(limits.reuse_distance // 2, sum(sizes) - persistent)
    # What is fetched arrives in a buffer, and is then copied out of it.
    arriving = min(limits.prefetch, limits.most_live, sum(sizes)) + max(sizes)
    return min(persistent + kept + arriving, sum(sizes)) + arriving
