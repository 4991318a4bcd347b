"""Where each ZeRO stage keeps gradients, as the backward pass hands them over."""

import math
from bisect import bisect_left, bisect_right
from itertools import accumulate

from ds_xpu.planner.memory.layout import Traffic
from ds_xpu.planner.memory.timeline import Timeline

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

    def __init__(self, timeline: Timeline, traffic: Traffic) -> None:
        self._sizes, self._trainable, self._traffic = timeline.sizes, timeline.trainable, traffic
        self._parts = Partitions(timeline, traffic.ranks)
        self._queue: list[int] = []
        self._queued = 0
        self.held = self.buckets = 0
        self.spike = (0, 0)

        stage, weight, on_device = traffic.stage, traffic.weight, not traffic.optimizer_home
        self._norm_bytes = NORM_BYTES * (not on_device and not traffic.norm_in_place)
        self._whole = self._parts.total * weight
        # bf16 with fp32 sums at stage 1 is another optimizer of DeepSpeed's, which has no buckets.
        self._sums_whole = stage == 1 and traffic.sums_in_fp32 and on_device
        # With the fused step, a rank that has no one to average with leaves gradients as they are.
        is_alone = stage < 3 and traffic.fused and traffic.ranks == 1 and not traffic.sums_in_fp32
        self._uses_buckets = stage > 0 and not (self._sums_whole or is_alone)
        self._reduces_at_once = self._uses_buckets and (stage > 1 or traffic.overlap)
        bucket = traffic.bucket if traffic.contiguous else min(traffic.bucket, self._parts.total)
        self._bucket = bucket * weight * (1 + (traffic.overlap and stage < 3)) * self._uses_buckets

        # What is there before the pass, and what the pass adds for the step.
        if stage == 3:
            self.buckets = self._bucket
            self.held, self._to_keep = self._parts.size * traffic.accumulator * on_device, 0
        elif not on_device:
            self.held = self._parts.largest * weight
            self._to_keep = self._parts.size * 4 * traffic.sums_in_fp32
        elif self._sums_whole:
            self.held, self._to_keep = self._parts.total * 4, 0
        elif traffic.sums_in_fp32:
            self._to_keep = self._parts.size * 4
        else:
            self._to_keep = self._parts.most_kept * weight if self._uses_buckets else self._whole
        self.for_the_step = self.held + self._to_keep

        self._summed_in_place = traffic.accumulates and (stage < 2 or is_alone)
        if self._summed_in_place:
            self.held += self._whole
        elif traffic.accumulates:
            self.held += self._to_keep
            # Stock ZeRO-2 collects each micro batch's gradients apart before it adds them.
            self._to_keep *= not (traffic.sums_in_fp32 or traffic.fused)

    def add(self, place: int) -> None:
        self.buckets = self._bucket
        size = self._sizes[place] * self._traffic.weight
        self._note(size)
        self.held += size * (not self._summed_in_place)
        if self._reduces_at_once:
            self._enqueue(place)

    def finish(self) -> None:
        if not self._uses_buckets:
            flattened = min(self._parts.total, _ALL_REDUCE_BUCKET + self._parts.largest)
            self.held = self.for_the_step
            is_reduced = self._sums_whole or self._traffic.stage == 0
            self._note(flattened * self._traffic.accumulator * is_reduced)
            return
        if not self._reduces_at_once:
            for place in self._trainable:
                self._enqueue(place)
        self._reduce()

    def _enqueue(self, place: int) -> None:
        size = self._sizes[place]
        if self._queued + size > self._traffic.bucket:
            self._reduce()
        self._queue.append(place)
        self._queued += size
        if size <= self._traffic.bucket:  # a larger one is reduced where it lies
            self.held -= size * self._traffic.weight

    def _reduce(self) -> None:
        if not self._queue:
            return
        traffic, size = self._traffic, self._queued * self._traffic.weight
        largest = max(self._sizes[place] for place in self._queue)
        if traffic.stage == 3:
            piece = largest // traffic.ranks
            copied = size * (len(self._queue) > 1)
            copied += 4 * self._queued // traffic.ranks * traffic.sums_in_fp32
            self._note(copied + self._norm_bytes * piece)
        else:
            piece = min(largest, self._parts.size)
            owners = set().union(*(self._parts.owners[place] for place in self._queue))
            if not traffic.sums_in_fp32:
                self._note(size * (len(owners) > 1))
            self.held += self._to_keep
            self._to_keep = 0
            self._note(size * (traffic.sums_in_fp32 and len(self._queue) + len(owners) > 2))
            self._note(self._norm_bytes * piece)
        if self._queued > traffic.bucket:
            self.held -= size
        self._queue, self._queued = [], 0

    def _note(self, temporary: int) -> None:
        self.spike = max(self.spike, (self.held, self.buckets + temporary), key=sum)
