"""Where `Scatter` keeps gradients, as the backward pass hands them over."""

from bisect import bisect_left, bisect_right
from collections import Counter
from itertools import accumulate

from ds_xpu.zero.footprint.settings import PassSettings
from ds_xpu.zero.footprint.timeline import Timeline
from ds_xpu.zero.reduction.interleaving import Interleaving
from ds_xpu.zero.wire.buckets import bucket_size


def bytes_while_sending(elements: int, passes: PassSettings) -> int:
    """The bucket, this rank's row of the result, and that row in the type of the sums."""
    row = elements // passes.ranks
    if passes.ranks == 1:
        return row * passes.accumulator
    return (elements + row) * passes.weight + row * passes.accumulator * passes.sums_in_fp32


class ScatteredGradients:
    """Its attributes are those of `buckets.Gradients`."""

    def __init__(self, timeline: Timeline, passes: PassSettings) -> None:
        self._passes, self._sizes = passes, timeline.sizes
        sizes = [timeline.sizes[place] for place in timeline.trainable]
        ends, ranks = [0, *accumulate(sizes)], passes.ranks
        partition = -(-ends[-1] // ranks)
        layout = Interleaving(partition, ranks, bucket_size(passes.bucket, max(sizes)))
        self._queue = []  # each bucket's elements and parameters; the last goes first
        self._unsent: Counter[int] = Counter()
        for span in layout.buckets:
            stop = span.first + ranks * span.width
            places = timeline.trainable[
                bisect_right(ends, span.first) - 1 : bisect_left(ends, stop)
            ]
            self._queue.append((stop - span.first, set(places)))
            self._unsent.update(places)
        self._arrived: set[int] = set()

        self.for_the_step = 0 if passes.optimizer_offload else partition * passes.accumulator
        self._to_allocate = self.for_the_step
        self._summed_in_place = passes.accumulates and passes.stage == 1
        self.held = ends[-1] * passes.weight * self._summed_in_place
        if passes.accumulates and passes.stage == 2:
            self.held, self._to_allocate = self.for_the_step, 0
        self.buckets, self.spike = 0, (0, 0)
        self._overlapped = 0  # gradients that stay until the next bucket goes

    def reach(self, places: tuple[int, ...]) -> None:
        """A bucket goes when its gradients are there, wherever the pass is."""

    def add(self, place: int) -> None:
        size = self._sizes[place] * self._passes.weight
        self.spike = max(self.spike, (self.held, size), key=sum)
        self.held += size * (not self._summed_in_place and self._unsent[place] > 0)
        self._arrived.add(place)
        while self._passes.stage == 2 and self._queue and self._queue[-1][1] <= self._arrived:
            self._send()

    def finish(self) -> None:
        while self._queue:
            self._send()

    def _send(self) -> None:
        passes, (elements, places) = self._passes, self._queue.pop()
        self.held, self._to_allocate = self.held + self._to_allocate, 0
        self.spike = max(self.spike, (self.held, bytes_while_sending(elements, passes)), key=sum)
        self._unsent.subtract(places)
        freed = sum(self._sizes[p] for p in places if not self._unsent[p]) * passes.weight
        if passes.overlap or passes.optimizer_offload:
            freed, self._overlapped = self._overlapped, freed
        self.held -= freed
