"""Keeps the ranks' collectives in one order, whichever modules each rank runs.

A pass follows a plan: the requests of the passes before it. A rank that skips a block still takes
part in gathering it. One that needs something else first finishes the plan, and then the ranks tell
each other what they need, request by request, until all have finished. What they asked for joins
the plan. The first pass has no plan, and every pass ends with one such exchange.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Protocol

import torch

from ds_xpu.zero.step.readback import Readback
from ds_xpu.zero.wire.wire import Wire

_PATIENCE = 4  # passes in which no rank needed a turn, before it leaves the plan


class Server(Protocol):
    """A request is a number below `request_count`."""

    request_count: int

    def perform(self, request: int, early: bool) -> None: ...
    def conclude(self, request: int, was_needed: bool) -> None: ...
    def is_fetch(self, request: int) -> bool: ...
    def may_prefetch(self, now: int, later: int) -> bool: ...


@dataclass
class _Turn:
    request: int
    idle: int = 0


class Schedule:
    def __init__(self, wire: Wire, server: Server) -> None:
        self._wire, self._server = wire, server
        self._plans: dict[Hashable, list[_Turn]] = {}
        self._readback = Readback()
        self.current: Hashable | None = None  # which pass is running

    def begin(self, key: Hashable, is_local: bool) -> None:
        """A local pass leaves the other ranks alone, unless it makes a request."""
        self.end()
        self._is_local = is_local
        self.current, self._plan = key, self._plans.get(key, [])
        self._needed, self._added = [0.0] * len(self._plan), list[_Turn]()
        self._next, self._prefetched = 0, -1

    def request(self, request: int) -> None:
        self._is_local = False
        rest = range(self._next, len(self._plan))
        turn = next((index for index in rest if self._plan[index].request == request), None)
        self._skip_to(len(self._plan) if turn is None else turn)
        if turn is None:
            self._exchange(request)
        else:
            self._needed[turn] = 1.0
            self._take_turn(was_needed=True)

    def end(self) -> None:
        key, self.current = self.current, None
        if key is None or self._is_local:
            return
        self._skip_to(len(self._plan))
        while self._exchange(None):
            pass
        for turn, ranks in zip(self._plan, self._needed_by, strict=True):
            turn.idle = 0 if ranks else turn.idle + 1
        self._plans[key] = [turn for turn in self._plan if turn.idle < _PATIENCE] + self._added

    def _skip_to(self, turn: int) -> None:
        while self._next < turn:
            self._take_turn(was_needed=False)

    def _take_turn(self, was_needed: bool) -> None:
        """What this sends depends on the plan alone, so it is the same on every rank."""
        server, request = self._server, self._plan[self._next].request
        if self._prefetched != self._next:
            server.perform(request, early=False)
        self._next += 1
        server.conclude(request, was_needed)
        if server.is_fetch(request):
            rest = range(self._next, len(self._plan))
            later = next((at for at in rest if server.is_fetch(self._plan[at].request)), None)
            if later is not None and server.may_prefetch(request, self._plan[later].request):
                self._prefetched = later
                server.perform(self._plan[later].request, early=True)

    def _exchange(self, request: int | None) -> bool:
        """Serves what any rank needs now. Returns whether there was anything."""
        count = self._server.request_count
        numbers = [float(each == request) for each in range(count)] + self._needed
        if self._wire.ranks > 1:
            ours, numbers = torch.tensor(numbers, dtype=torch.float32), []
            self._wire.report_to(self._readback)
            ours = ours.to(self._wire.device, non_blocking=True)
            self._readback.ask(ours, numbers.extend, (self._wire.group,))
            self._readback.read()
        self._needed_by = numbers[count:]
        for each in filter(numbers.__getitem__, range(count)):
            self._added.append(_Turn(each))
            self._server.perform(each, early=False)
            self._server.conclude(each, was_needed=each == request)
        return any(numbers[:count])
