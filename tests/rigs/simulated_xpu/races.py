"""Collects the races that csrc/order.hpp finds, and tells it of our own kernels and copies."""

import ctypes
import sys
import traceback
import zlib
from contextlib import contextmanager
from functools import cache

import torch

from tests.rigs.simulated_xpu.native import library

_found = []


@ctypes.CFUNCTYPE(None, ctypes.c_char_p)
def _note(message):
    _found.append(f"{message.decode()}\n{''.join(traceback.format_stack(limit=12)[:-1])}")


@contextmanager
def watching():
    """Yields a list that fills with the races of the work inside."""
    _watch_our_runtime()
    torch.xpu.synchronize()
    _found.clear()
    library.simulated_report_races(_note)
    try:
        yield _found
    finally:
        library.simulated_report_races(None)


@contextmanager
def refused():
    with watching() as found:
        yield
    assert not found, f"{len(found)} races. The first: {found[0]}"


def _enqueue(name, accesses):
    """Each access is an address, a count of bytes and whether they are written."""
    words = [word for start, size, writes in accesses for word in (start, start + size, writes)]
    library.simulated_enqueue(name.encode(), (ctypes.c_uint64 * len(words))(*words), len(accesses))


@cache
def _watch_our_runtime():
    from ds_xpu.ops.core import dispatch
    from ds_xpu.runtime.kernels import Kernel
    from ds_xpu.runtime.launcher import launcher

    stock_launch, stock_copy = Kernel.launch, launcher().copy_bytes
    stock_tag = torch.serialization.location_tag

    def launch(kernel, arguments, *geometry):
        # Tables hold bare addresses, so the tensors are taken from the op that is running.
        frame = sys._getframe()
        while frame and frame.f_code is not dispatch.run.__code__:
            frame = frame.f_back
        given = [arguments, frame and [frame.f_locals["args"], frame.f_back.f_locals]]
        spans = {_span(tensor) for tensor in _tensors(given) if tensor.is_xpu and tensor.numel()}
        before = _checksums(spans)
        stock_launch(kernel, arguments, *geometry)
        after = _checksums(spans)
        _enqueue(kernel.name, [(*span, before[span] != after[span]) for span in spans])

    def copy_bytes(queue, target, source, size):
        stock_copy(queue, target, source, size)
        _enqueue("a transfer", [(target, size, True), (source, size, False)])

    def location_tag(storage):  # which a save asks of each storage that it reads
        if storage.device.type == "cpu":
            span = storage.data_ptr(), storage.nbytes()
            library.simulated_save_reads(*map(ctypes.c_uint64, span))
        return stock_tag(storage)

    Kernel.launch, launcher().copy_bytes = launch, copy_bytes
    torch.serialization.location_tag = location_tag


def _tensors(value):
    if torch.is_tensor(value):
        yield value
    elif isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tensors(each)


def _span(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), (last + 1) * tensor.itemsize


def _checksums(spans):
    """A kernel has written to whatever it changes."""
    library.simulated_drain_queue()
    return {span: zlib.crc32((ctypes.c_char * span[1]).from_address(span[0])) for span in spans}
