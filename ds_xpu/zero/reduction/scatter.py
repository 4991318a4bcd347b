"""Reduce-scatters the gradients of ZeRO-1 and ZeRO-2, a bucket at a time.

Every rank sends every bucket once in a backward pass, in one agreed order, whichever parameters it
used. So ranks may take different paths. A gradient that comes after its bucket has gone waits for
the next pass, or for a second round before the step.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ds_xpu.zero.changes.accessors import Fragment
from ds_xpu.zero.reduction.arrivals import Arrivals
from ds_xpu.zero.reduction.interleaving import Interleaving, Span, cuts
from ds_xpu.zero.reduction.sums import Sums
from ds_xpu.zero.step.readback import Readback
from ds_xpu.zero.upstream import StockStage12
from ds_xpu.zero.wire.buckets import Cut, bucket_size, pieces_of
from ds_xpu.zero.wire.wire import Wire


@dataclass(eq=False)
class _Bucket:
    name: int
    group: int
    span: Span
    rows: list[list[Cut]]
    grads: dict[Any, Tensor] = field(default_factory=dict)  # flat, and not yet sent
    awaited: int = 0  # parameters whose gradients are still to come in this pass

    @property
    def params(self) -> list[Any]:
        return list(dict.fromkeys(c.param for c in chain(*self.rows) if c.param is not None))


class Scatter:
    def __init__(
        self,
        zero: StockStage12,
        model: Any,
        wire: Wire,
        sums: Sums,
        new_sum: Callable[[int], Tensor],
    ) -> None:
        """`new_sum` gives room for this rank's share of a group's gradient."""
        self._zero, self._wire, self.sums, self._new_sum = zero, wire, sums, new_sum
        self._params = list(chain(*zero.bit16_groups))
        size = bucket_size(zero.reduce_bucket_size, max(map(Tensor.numel, self._params)))
        self.bucket_size, masters = size, zero.single_partition_of_fp32_groups
        self.layouts = [Interleaving(len(master), wire.ranks, size) for master in masters]
        self._buckets: list[_Bucket] = []
        for group, layout in enumerate(self.layouts):
            self._buckets += (self._bucket(group, span) for span in layout.buckets)
        self._tails = [self._bucket(group, each.tail) for group, each in enumerate(self.layouts)]
        self._buckets_of, self._tail_cuts_of = defaultdict(list), defaultdict(list)
        for bucket in self._buckets:
            for param in bucket.params:
                self._buckets_of[param].append(bucket)
        for tail in self._tails:
            for rank, row in enumerate(tail.rows):
                at = 0
                for cut in row:
                    self._tail_cuts_of[cut.param].append((tail.group, rank, at, cut))
                    at += cut.stop - cut.start
        self.fragments_of: dict[Any, list[Fragment]] = defaultdict(list)  # what this rank holds
        for bucket in self._buckets + self._tails:
            at = bucket.span.held_at
            for param, start, stop in bucket.rows[wire.rank]:
                self.fragments_of[param].append(Fragment(at, start, stop - start))
                at += stop - start
        self.arrivals = Arrivals(model, self._params)
        self._is_ordered = False
        self.discard()

    def discard(self) -> None:
        self._wire.stream.join()
        self.sums.clear()
        self.shares: dict[int, Tensor] = {}
        for bucket in self._buckets:
            bucket.grads.clear()
        # A tail holds a little of several parameters. Copies spare keeping their whole gradients.
        self._tail_sums: dict[int, Tensor] = {}
        self._expected: Counter[Any] | None = None  # None between backward passes
        self._sent = 0
        self._watched: Any = None

    def begin(self, in_outer_task: bool) -> None:
        if self._expected is not None or not self._zero.partition_gradients:
            return
        self._expected = self.arrivals.expect(in_outer_task)
        for bucket in self._buckets:
            bucket.awaited = 0
        for param in self._expected:
            for bucket in self._buckets_of[param]:
                bucket.awaited += 1

    def add(self, param: Any) -> None:
        """The parameter's gradient is ready. ZeRO-1 leaves them all to `finish`."""
        if not self._zero.partition_gradients or not getattr(param, "ds_grad_is_ready", True):
            return
        self.begin(in_outer_task=False)
        self.arrivals.note(param)
        # The first hook is DeepSpeed's. Any other must still find the gradient, so it waits a turn.
        ready, self._watched = [self._watched], param
        if len(param._post_accumulate_grad_hooks or ()) < 2:
            ready, self._watched = [*ready, param], None
        for each in ready:
            if each is not None:
                self._arrive(each)
        self._send_in_order(only_complete=True)

    def finish(self) -> None:
        for param in self._params:
            self._take(param)
        self._send_in_order(only_complete=False)
        self._send_tails()
        self._wire.stream.join()  # the script's own collectives share oneCCL's buffers with ours
        self._expected, self._sent, self._watched = None, 0, None

    def ask_if_late(self, readback: Readback) -> list[float]:
        """After `readback` is read, the list says whether `send_late` is needed."""
        late: list[float] = []
        for param in self._params:  # from a backward pass that was not the engine's
            self._take(param)
        is_late = bool(self._tail_sums) or any(bucket.grads for bucket in self._buckets)
        flag = torch.full((), float(is_late), device=self._wire.device)
        readback.ask(flag, late.extend, (self._wire.group,))
        self._wire.report_to(readback)
        return late

    def send_late(self) -> None:
        ours = [float(bool(bucket.grads)) for bucket in self._buckets]
        readback, counts = Readback(), list[float]()
        flags = torch.tensor(ours, dtype=torch.float32, device=self._wire.device)
        readback.ask(flags, counts.extend, (self._wire.group,))
        readback.read()
        for bucket, count in zip(self._buckets, counts, strict=True):
            if count or bucket.name not in self.sums.written:
                self._send(bucket)
        self._send_tails()
        self._wire.verify()

    def drop_unsent(self, param: Any) -> None:
        for bucket in self._buckets_of[param]:
            bucket.grads.pop(param, None)
        for group, rank, at, (_, start, stop) in self._tail_cuts_of.get(param, ()):
            if group in self._tail_sums:
                self._tail_sums[group][rank, at : at + stop - start] = 0

    def _bucket(self, group: int, span: Span) -> _Bucket:
        params = self._zero.round_robin_bit16_groups[group]
        offsets = self._zero.round_robin_bit16_offsets[group]
        starts = (span.first + rank * span.pitch for rank in range(self._wire.ranks))
        rows = [list(cuts(params, offsets, start, start + span.width)) for start in starts]
        return _Bucket(hash((group, span)), group, span, rows)

    def _arrive(self, param: Any) -> None:
        self._take(param)
        assert self._expected is not None
        self._expected[param] -= 1
        if self._expected[param] == 0:
            for bucket in self._buckets_of[param]:
                bucket.awaited -= 1

    def _take(self, param: Any) -> None:
        if (grad := self._zero.get_gradient_for_reduction(param)) is None:
            return
        self._zero.clear_grad_attribute(param)
        grad, totals = grad.detach().reshape(-1), dict[int, Tensor]()
        for group, rank, at, (_, start, stop) in self._tail_cuts_of.get(param, ()):
            self._tail_rows(group)[rank, at : at + stop - start] += grad[start:stop]
        for bucket in self._buckets_of[param]:
            earlier = bucket.grads.get(param)
            if earlier is not None and id(earlier) not in totals:
                totals[id(earlier)] = earlier + grad
            bucket.grads[param] = grad if earlier is None else totals[id(earlier)]

    def _tail_rows(self, group: int) -> Tensor:
        if group not in self._tail_sums:
            shape = (self._wire.ranks, self.layouts[group].tail.width)
            self._tail_sums[group] = torch.zeros(
                shape, dtype=torch.float32, device=self._wire.device
            )
        return self._tail_sums[group]

    def _send_in_order(self, only_complete: bool) -> None:
        if not self._is_ordered:
            places = self.arrivals.agreed_order(self._wire)
            self._buckets.reverse()
            self._buckets.sort(key=lambda b: -min(map(places.__getitem__, b.params), default=0))
            self._is_ordered = True
        while self._sent < len(self._buckets):
            if only_complete and self._buckets[self._sent].awaited:
                return
            self._send(self._buckets[self._sent])
            self._sent += 1

    def _send_tails(self) -> None:
        for tail in self._tails:
            if tail.span.width:
                rows = self._tail_rows(tail.group)
                self._reduce(tail, [[row] for row in rows], rows)
        self._tail_sums.clear()

    def _send(self, bucket: _Bucket) -> None:
        grads, bucket.grads = bucket.grads, {}
        self._reduce(bucket, [pieces_of(row, grads) for row in bucket.rows], grads)

    def _reduce(self, bucket: _Bucket, rows: list[list[Any]], reading: Any) -> None:
        if bucket.group not in self.shares:
            self.shares[bucket.group] = self._new_sum(bucket.group)
        target = bucket.span.held(self.shares[bucket.group])
        sent = self._zero.communication_data_type

        def work() -> None:
            mean = self._wire.average(bucket.name, rows, sent, target.dtype)
            self.sums.add(bucket.name, [target], mean)

        self._wire.stream.run(work, reading)
