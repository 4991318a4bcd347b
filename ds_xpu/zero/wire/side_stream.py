"""Work that may run beside the model's own, on another stream."""

from collections import deque
from collections.abc import Callable
from typing import Any

from deepspeed.accelerator import get_accelerator


class SideStream:
    def __init__(self, overlaps: bool, depth: int = 1) -> None:
        """Without `overlaps`, work simply runs on the caller's stream."""
        accelerator = get_accelerator()
        has_streams = not accelerator.is_synchronized_device()
        self._stream = accelerator.Stream() if overlaps and has_streams else None
        self._depth = depth
        self._busy: deque[tuple[Any, Any]] = deque()

    def run(self, work: Callable[[], Any], reading: Any = None) -> Any:
        """Starts after all that the caller has queued, and returns an event for `wait`.

        `reading` is kept alive until the caller's stream has waited, which is at most `depth` calls
        later. The allocator would otherwise hand its memory out too soon.
        """
        if self._stream is None:
            work()
            return None
        self._stream.wait_stream(get_accelerator().current_stream())
        with get_accelerator().stream(self._stream):
            work()
        event = self._stream.record_event()
        if reading is not None:
            self._busy.append((event, reading))
            if len(self._busy) > self._depth:
                wait(self._busy[0][0])
                self._busy.popleft()
        return event

    def join(self) -> None:
        if self._stream is not None:
            get_accelerator().current_stream().wait_stream(self._stream)
        self._busy.clear()


def wait(event: Any) -> None:
    """The current stream waits, and the host does not."""
    if event is not None:
        get_accelerator().current_stream().wait_event(event)
