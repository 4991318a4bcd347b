"""Kernels that are loaded and ready to launch, once for each device."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch

from ds_xpu.runtime import cache
from ds_xpu.runtime.compilers import compiler_inputs, icpx_release
from ds_xpu.runtime.errors import KernelError, KernelUnavailable
from ds_xpu.runtime.programs import Program
from ds_xpu.runtime.queues import GPU_BUILD_OPTIONS, OPENERS, Geometry, Queue

T = TypeVar("T")
Check = Callable[[torch.device, str, "Kernel"], None]

_outcomes: dict[Hashable, Any] = {}
_launches: Counter[str] = Counter()
_tally = ContextVar("tally", default=_launches)
_checks: list[Check] = []
# One for each outcome, as a check waits for a thread that loads kernels itself.
_locks: dict[Hashable, threading.Lock] = {}
_forked_while_running = False


class Kernel(NamedTuple):
    name: str
    queue: Queue
    handle: Any
    arguments_type: type

    def launch(self, arguments: Any, work_groups: int, items: int) -> None:
        if type(arguments) is not self.arguments_type:
            raise TypeError(f"{self.name} takes {self.arguments_type}, not {type(arguments)}")
        self.queue.launch(
            self.handle, vars(self.arguments_type)["layout"].pack(arguments), work_groups, items
        )
        _tally.get()[self.name] += 1


def launch_counts() -> Counter[str]:
    """How often this process has launched each kernel."""
    return _launches.copy()


def geometry(device: torch.device) -> Geometry:
    return _queue(device).geometry


def is_gpu(device: torch.device) -> bool:
    return bool(_queue(device).gpu)


def load(device: torch.device, stem: str, name: str) -> Kernel:
    """Kernel `name` of `stem`.cpp. On a GPU, it has passed its check."""
    if _tally.get() is not _launches:
        return _load_unchecked(device, stem, name)
    return _once((device, name), lambda: _checked(device, stem, name))


def checks_first_use(check: Check) -> Check:
    """The layer that knows what kernels compute supplies this. It raises KernelError to refuse."""
    _checks.append(check)
    return check


@contextmanager
def unchecked() -> Iterator[Counter[str]]:
    """In this thread, kernels load with no check, and their launches are counted apart."""
    token = _tally.set(Counter())
    try:
        yield _tally.get()
    finally:
        _tally.reset(token)


def _checked(device: torch.device, stem: str, name: str) -> Kernel:
    kernel = _load_unchecked(device, stem, name)
    if gpu := kernel.queue.gpu:
        program = Program(stem, cpu_layout=False)
        subject = [gpu, *program.inputs(), *compiler_inputs(), *GPU_BUILD_OPTIONS]
        subject.append(icpx_release() or "")
        # Only a pass is kept, so that a fault which is mended needs no clearing of the cache.
        if _checks and not cache.is_noted(f"{name}.passed", subject):
            for check in _checks:
                check(device, stem, kernel)
            cache.note(f"{name}.passed", subject)
    return kernel


def _load_unchecked(device: torch.device, stem: str, name: str) -> Kernel:
    def load_it() -> Kernel:
        queue = _queue(device)
        program = Program(stem, queue.geometry.cpu_layout)
        return Kernel(name, queue, queue.load(program, name), program.arguments_type(name))

    return _once((device, name, "unchecked"), load_it)


def _queue(device: torch.device) -> Queue:
    return _once(device, lambda: OPENERS[device.type](device))


def _once(key: Hashable, make: Callable[[], T]) -> T:
    """Remembers failures too: a build that failed would otherwise be retried at every step."""
    if _forked_while_running:
        raise KernelUnavailable(
            "this process was forked after SYCL had started, and the runtime's threads do not "
            "survive that. Use multiprocessing's 'spawn' start method"
        )
    if key not in _outcomes:
        with _locks.setdefault(key, threading.Lock()):
            try:
                if key not in _outcomes:
                    _outcomes[key] = make()
            except KernelError as error:
                _outcomes[key] = error
    outcome = _outcomes[key]
    if isinstance(outcome, KernelError):
        raise KernelUnavailable(str(outcome))
    return outcome


def _note_fork() -> None:
    global _forked_while_running
    _forked_while_running |= any(not isinstance(made, KernelError) for made in _outcomes.values())


os.register_at_fork(after_in_child=_note_fork)
