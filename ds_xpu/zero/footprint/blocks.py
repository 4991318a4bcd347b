"""The whole weights and gradients that `ByBlock` holds, as the passes go from block to block."""

from collections import Counter, deque
from itertools import groupby

from ds_xpu.zero.footprint.scatter import bytes_while_sending
from ds_xpu.zero.footprint.settings import PassSettings
from ds_xpu.zero.footprint.timeline import Timeline
from ds_xpu.zero.gathering.limits import is_reduced_alone
from ds_xpu.zero.wire.buckets import BUCKETS_ON_THE_WAY, bucket_size


class Blocks:
    """Which block has each parameter, and which blocks stay whole between their uses."""

    def __init__(self, timeline: Timeline, passes: PassSettings) -> None:
        sizes, limits = timeline.sizes, passes.limits
        alone = [[place] for place in range(len(sizes))]
        found = timeline.blocks(limits.most_live) if timeline.blocks else alone
        self.of = {place: number for number, places in enumerate(found) for place in places}
        gathered = [size * (size > passes.persistence_threshold) for size in sizes]
        self.sizes = [sum(gathered[place] for place in places) for places in found]
        self.persistent = sum(sizes) - sum(gathered)
        self.is_reduced_alone = [
            is_reduced_alone(sum(sizes[place] for place in places), bool(size))
            for size, places in zip(self.sizes, found, strict=True)
        ]

        fetched = [each.parameters for each in timeline.events if each.event == "fetch"]
        forward = fetched[: fetched.index(())] if () in fetched else fetched[: len(fetched) // 2]
        order, self.turns = self._order(forward), self._order(fetched)
        self.kept = limits.kept_for_backward(order, self.sizes)
        shared = (block for block, uses in Counter(order).items() if uses > 1)
        total = sum(self.sizes)
        self.tied = {each for each in shared if limits.kept_between_uses(self.sizes[each], total)}
        staying = self.kept | self.tied
        twice = sum(self.sizes[block] for block in order if block not in staying)
        self.gathered_in_both_passes = 2 * twice + sum(self.sizes[block] for block in staying)

    def _order(self, fetched: list[tuple[int, ...]]) -> list[int]:
        blocks = (self.of[places[0]] for places in fetched if places)
        return [block for block, _ in groupby(block for block in blocks if self.sizes[block])]


class BlockGathering:
    """The weights that are whole, in elements."""

    def __init__(self, timeline: Timeline, passes: PassSettings) -> None:
        self._blocks, self._passes = Blocks(timeline, passes), passes
        self._bucket = bucket_size(passes.gather_bucket, max(timeline.sizes))
        self._largest = max(timeline.sizes)
        self._whole: set[int] = set()
        self._ahead: int | None = None
        self._finished: set[int] = set()  # they go when the pass reaches another block
        self._is_recomputing = False  # two fetches in a row mean that a checkpoint recomputes
        self._turn, self._in_backward = -1, False

    @property
    def held(self) -> int:
        return self._blocks.persistent + sum(self._blocks.sizes[block] for block in self._whole)

    def fetch(self, places: tuple[int, ...]) -> int:
        """Returns the elements of the buffers that the gather passes through."""
        blocks, passes = self._blocks, self._passes
        self._in_backward |= not places
        is_recomputing, self._is_recomputing = self._is_recomputing, self._in_backward
        if not places or not blocks.sizes[block := blocks.of[places[0]]]:
            return 0
        if not is_recomputing:
            self._whole -= self._finished - blocks.tied - {block}
            self._finished.clear()
        if self._turn < 0 or block != blocks.turns[self._turn]:
            self._turn += 1
        before, self._whole = self._whole, self._whole | {block}
        if block not in before or block == self._ahead:
            self._prefetch_after(block)
        sent = min(max((blocks.sizes[b] for b in self._whole - before), default=0), self._bucket)
        if passes.frozen_format:  # one matrix's codes at a time, in at most half a weight's bytes
            return self._largest // 2 if passes.weight_offload or passes.ranks > 1 else 0
        own_rows = 2 if passes.weight_offload else 1  # the second comes from the host
        return sent + own_rows * sent // passes.ranks if passes.ranks > 1 else 0

    def _prefetch_after(self, block: int) -> None:
        sizes, later = self._blocks.sizes, self._blocks.turns[self._turn :]
        ahead = next((each for each in later if each not in self._whole), None)
        if ahead is not None and self._passes.limits.may_prefetch(sizes[block], sizes[ahead]):
            self._whole.add(ahead)
            self._ahead = ahead

    def release(self, places: tuple[int, ...]) -> None:
        self._is_recomputing = False
        if places and (self._in_backward or self._blocks.of[places[0]] not in self._blocks.kept):
            self._finished.add(self._blocks.of[places[0]])


class BlockGradients:
    """Its attributes are those of `buckets.Gradients`."""

    def __init__(self, timeline: Timeline, passes: PassSettings) -> None:
        self._blocks, self._sizes, self._passes = Blocks(timeline, passes), timeline.sizes, passes
        trained = [timeline.sizes[place] for place in timeline.trainable]
        self._bucket = bucket_size(passes.bucket, max(trained))
        share = sum(trained) // passes.ranks * passes.accumulator
        self.held = self.for_the_step = 0 if passes.optimizer_offload else share
        self.buckets, self.spike = 0, (0, 0)
        self._block, self._waiting, self._overlapped = -1, 0, 0
        self._on_the_way: deque[int] = deque(maxlen=BUCKETS_ON_THE_WAY)

    def reach(self, places: tuple[int, ...]) -> None:
        block = self._blocks.of[places[0]] if places else self._block
        if block != self._block and self._blocks.is_reduced_alone[block]:
            self._block = block
            self.finish()

    def add(self, place: int) -> None:
        self._waiting += self._sizes[place]
        self.held += self._sizes[place] * self._passes.weight
        self.spike = max(self.spike, (self.held, 0), key=sum)

    def finish(self) -> None:
        if not self._waiting:
            return
        passes, freed = self._passes, self._waiting
        sending = bytes_while_sending(min(freed, self._bucket), passes)
        self.spike = max(self.spike, (self.held, sending), key=sum)
        if passes.optimizer_offload:  # its mean stays while it travels to the host
            starts = range(0, freed, self._bucket)
            self._on_the_way += (min(self._bucket, freed - start) for start in starts)
            self.buckets = sum(self._on_the_way) // passes.ranks * passes.accumulator
        if passes.overlap or passes.optimizer_offload or passes.weight_offload:
            freed, self._overlapped = self._overlapped, freed
        self.held, self._waiting = self.held - freed * passes.weight, 0
