"""The whole weights that ZeRO-3 holds as it fetches, prefetches and releases them."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate

from ds_xpu.zero.layout import PassSettings
from ds_xpu.zero.timeline import Timeline

# Every module prefetches, but the timeline lists only the half or so that have parameters.
_PREFETCHES_FOR_EACH_FETCH = 2


@dataclass
class _Batch:
    """Weights gathered in one buffer. The first use copies them out, and the last frees it."""

    elements: int
    unused: int
    is_unpacked: bool = False


class Gathering:
    def __init__(self, timeline: Timeline, passes: PassSettings) -> None:
        self._sizes, self._passes = timeline.sizes, passes
        fetches = (each for each in timeline.events if each.event == "fetch")
        self._order = [place for each in fetches for place in each.parameters]
        self._distance = [0, *accumulate(self._sizes[place] for place in self._order)]
        self._uses = defaultdict(list)
        for turn, place in enumerate(self._order):
            self._uses[place].append(turn)
        self._turn = self._prefetched_to = 0
        self._whole: set[int] = set()
        self._batches: dict[int, _Batch] = {}
        self._saved: set[int] = set()
        self.elements = self.in_buffers = 0

    @property
    def held(self) -> int:
        """Elements on the device, with the copies that ZeRO does not count."""
        return self.elements + self.in_buffers + sum(self._sizes[place] for place in self._saved)

    def fetch(self, places: tuple[int, ...]) -> int:
        """Returns the elements of buffers that this fetch is the last to need."""
        self._gather([place for place in places if place not in self._whole])
        freed = 0
        for batch in (self._batches.pop(place) for place in places if place in self._batches):
            if not batch.is_unpacked:
                batch.is_unpacked = True
                self.in_buffers += batch.elements
            batch.unused -= 1
            if not batch.unused:
                freed += batch.elements
        self.in_buffers -= freed

        self._turn += len(places)
        self._prefetched_to = max(self._prefetched_to, self._turn)
        for _ in range(_PREFETCHES_FOR_EACH_FETCH):
            self._prefetch()
        return freed

    def _prefetch(self) -> None:
        room = min(self._passes.most_live - self.elements, self._passes.prefetch)
        ahead: list[int] = []
        while room > 0 and self._prefetched_to < len(self._order):
            place = self._order[self._prefetched_to]
            self._prefetched_to += 1
            if place not in self._whole and place not in ahead:
                ahead.append(place)
                room -= self._sizes[place]
        self._gather(ahead)

    def release(self, places: tuple[int, ...]) -> None:
        for place in places:
            if place in self._whole and not self._is_wanted_soon(place):
                self._whole.remove(place)
                self.elements -= self._sizes[place]

    def release_recomputed(self, places: tuple[int, ...]) -> None:
        """A checkpoint has saved these weights for their backward, which will gather them anew."""
        self.release(places)
        self._saved.update(set(places) - self._whole)

    def drop_saved(self, places: tuple[int, ...]) -> None:
        self._saved.difference_update(places)

    def _gather(self, places: list[int]) -> None:
        self._whole.update(places)
        elements = sum(self._sizes[place] for place in places)
        self.elements += elements
        if len(places) > 1 and self._passes.ranks > 1 and not self._passes.gathers_singly:
            self._batches |= dict.fromkeys(places, _Batch(elements, len(places)))

    def _is_wanted_soon(self, place: int) -> bool:
        if self._sizes[place] <= self._passes.persistence_threshold:
            return True
        uses = self._uses[place]
        later = uses[bisect_left(uses, self._turn) :]
        return bool(later) and (
            later[0] < self._prefetched_to
            or self._distance[later[0]] - self._distance[self._turn] < self._passes.reuse_distance
        )
