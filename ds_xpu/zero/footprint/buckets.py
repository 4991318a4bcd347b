"""Where each ZeRO stage keeps gradients, as the backward pass hands them over."""

import math
from bisect import bisect_left, bisect_right
from itertools import accumulate

from ds_xpu.zero.footprint.settings import PassSettings
from ds_xpu.zero.footprint.timeline import Timeline
from ds_xpu.zero.reduction.strategies import OneRank, Reduction

NORM_BYTES = 8  # the stock norm copies each gradient to fp64
_ALL_REDUCE_BUCKET = 500_000_000  # without ZeRO; no setting changes it


class Partitions:
    """How stages 1 and 2 cut the trainable parameters, laid end to end, among the ranks."""

    def __init__(self, timeline: Timeline, ranks: int) -> None:
        sizes = [timeline.sizes[place] for place in timeline.trainable]
        ends = [0, *accumulate(sizes)]
        self.total, self.largest = ends[-1], max(sizes)
        self.size = max(math.ceil(self.total / ranks), 1)
        self.owners = {
            place: {start // self.size, (end - 1) // self.size}
            for place, start, end in zip(timeline.trainable, ends, ends[1:], strict=False)
        }
        # A rank keeps the whole gradient of every parameter that reaches into its partition.
        self.most_kept = max(
            ends[bisect_left(ends, min((rank + 1) * self.size, self.total))]
            - ends[bisect_right(ends, rank * self.size) - 1]
            for rank in set().union(*self.owners.values())
            if rank >= 0
        )


class Gradients:
    """`held` and `buckets` are bytes now. `spike` is the most that they were since it was reset."""

    def __init__(self, timeline: Timeline, passes: PassSettings) -> None:
        self._sizes, self._trainable, self._passes = timeline.sizes, timeline.trainable, passes
        self._parts = Partitions(timeline, passes.ranks)
        self._queue: list[int] = []
        self._queued = 0
        self.held = self.buckets = 0
        self.spike = (0, 0)

        stage, weight, on_device = passes.stage, passes.weight, not passes.optimizer_offload
        self._norm_bytes = 0 if on_device or passes.norm_in_place else NORM_BYTES
        self._whole = self._parts.total * weight
        # bf16 with fp32 sums at stage 1 is another optimizer of DeepSpeed's, which has no buckets.
        self._sums_whole = stage == 1 and passes.sums_in_fp32 and on_device
        is_alone = stage < 3 and passes.reduction is OneRank
        self._uses_buckets = stage > 0 and not (self._sums_whole or is_alone)
        self._reduces_at_once = self._uses_buckets and (stage > 1 or passes.overlap)
        bucket = passes.bucket if passes.contiguous else min(passes.bucket, self._parts.total)
        buffers = 2 if passes.overlap and stage < 3 else 1
        self._bucket = buffers * bucket * weight if self._uses_buckets else 0

        # What is there before the pass, and what the pass adds for the step.
        if stage == 3:
            self.buckets = self._bucket
            self.held = self._parts.size * passes.accumulator if on_device else 0
            self._to_keep = 0
        elif not on_device:
            self.held = self._parts.largest * weight
            self._to_keep = self._parts.size * 4 if passes.sums_in_fp32 else 0
        elif self._sums_whole:
            self.held, self._to_keep = self._parts.total * 4, 0
        elif passes.sums_in_fp32:
            self._to_keep = self._parts.size * 4
        else:
            self._to_keep = self._parts.most_kept * weight if self._uses_buckets else self._whole
        self.for_the_step = self.held + self._to_keep

        self._summed_in_place = passes.accumulates and (stage < 2 or is_alone)
        if self._summed_in_place:
            self.held += self._whole
        elif passes.accumulates:
            self.held += self._to_keep
            # Only stock ZeRO-2 collects each micro batch's gradients apart before it adds them.
            if passes.sums_in_fp32 or passes.reduction is not Reduction:
                self._to_keep = 0

    def reach(self, places: tuple[int, ...]) -> None:
        """A bucket goes when it is full, wherever the pass is."""

    def add(self, place: int) -> None:
        self.buckets = self._bucket
        size = self._sizes[place] * self._passes.weight
        self._note(size)
        if not self._summed_in_place:
            self.held += size
        if self._reduces_at_once:
            self._enqueue(place)

    def finish(self) -> None:
        if not self._uses_buckets:
            flattened = min(self._parts.total, _ALL_REDUCE_BUCKET + self._parts.largest)
            self.held = self.for_the_step
            is_reduced = self._sums_whole or self._passes.stage == 0
            self._note(flattened * self._passes.accumulator if is_reduced else 0)
            return
        if not self._reduces_at_once:
            for place in self._trainable:
                self._enqueue(place)
        self._reduce()

    def _enqueue(self, place: int) -> None:
        size = self._sizes[place]
        if self._queued + size > self._passes.bucket:
            self._reduce()
        self._queue.append(place)
        self._queued += size
        if size <= self._passes.bucket:  # a larger one is reduced where it lies
            self.held -= size * self._passes.weight

    def _reduce(self) -> None:
        if not self._queue:
            return
        passes, size = self._passes, self._queued * self._passes.weight
        largest = max(self._sizes[place] for place in self._queue)
        if passes.stage == 3:
            piece = largest // passes.ranks
            copied = size if len(self._queue) > 1 else 0
            if passes.sums_in_fp32:
                copied += 4 * self._queued // passes.ranks
            self._note(copied + self._norm_bytes * piece)
        else:
            piece = min(largest, self._parts.size)
            owners = set().union(*(self._parts.owners[place] for place in self._queue))
            if not passes.sums_in_fp32:
                self._note(size if len(owners) > 1 else 0)
            self.held += self._to_keep
            self._to_keep = 0
            if passes.sums_in_fp32 and len(self._queue) + len(owners) > 2:
                self._note(size)
            self._note(self._norm_bytes * piece)
        if self._queued > passes.bucket:
            self.held -= size
        self._queue, self._queued = [], 0

    def _note(self, temporary: int) -> None:
        self.spike = max(self.spike, (self.held, self.buckets + temporary), key=sum)
