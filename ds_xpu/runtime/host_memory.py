"""Host memory of exactly the size asked for, and copies that the host does not wait for.

torch's pinned allocator rounds up to a power of two, and on an XPU torch copies any other memory
through a buffer of that allocator. DeepSpeed registers memory with a Level Zero context of its own,
which is not torch's. So this asks SYCL, on torch's queue, to pin and to copy.
"""

import ctypes
import mmap
import os
import weakref
from collections.abc import Iterator
from contextlib import suppress
from ctypes import byref, c_uint32, c_void_p

import torch
from torch import Tensor

from ds_xpu import notices
from ds_xpu.runtime import kernels
from ds_xpu.runtime.launcher import launcher

# Arc A-series takes no allocation of 4 GiB. Memory is pinned and copied within these bounds.
_LARGEST_RANGE = 1 << 31
_FIND = b"zexDriverGetHostPointerBaseAddress"


class _Mapping(mmap.mmap):
    """Only a subclass can be watched by a finalizer."""


def host_empty(size: int, dtype: torch.dtype, device: torch.device, pinned: bool) -> Tensor:
    """For copies to and from `device`."""
    pages = -(-max(size * dtype.itemsize, 1) // mmap.PAGESIZE)
    memory = _Mapping(-1, pages * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):  # where the kernel has them, large pages fill and pin far sooner
        memory.madvise(mmap.MADV_HUGEPAGE)
    tensor = torch.frombuffer(memory, dtype=dtype, count=max(size, 1))
    start, ranges = tensor.data_ptr(), []
    if pinned and device.type != "cpu":
        # Or each worker of a data loader would get a copy of every pinned page.
        memory.madvise(mmap.MADV_DONTFORK)
        is_xpu = device.type == "xpu"
        ranges = list(_ranges(start, len(memory))) if is_xpu else [(start, len(memory))]
        for first, count in ranges:
            _pin(device, first, count)
        if (
            is_xpu
            and kernels.is_gpu(device)
            and any(_is_pinned(first) is False for first, _ in ranges)
        ):
            notices.warn_once(
                "the driver did not pin the offloaded memory, so its copies are slower and block. "
                "Look at `ulimit -l`, and at the free RAM."
            )
    finalizer = weakref.finalize(memory, _release, device, ranges, os.getpid())
    finalizer.atexit = False
    return tensor[:size]


def transfer(target: Tensor, source: Tensor) -> Tensor:
    """On the current stream. The caller keeps both alive until the stream has done it."""
    host, card = (target, source) if target.is_cpu else (source, target)
    if not (card.is_xpu and host.is_cpu):
        return target.copy_(source, non_blocking=True)
    queue = torch.xpu.current_stream(card.device).sycl_queue
    for first, count in _ranges(host.data_ptr(), host.nbytes):
        offset = first - host.data_ptr()
        launcher().copy_bytes(queue, target.data_ptr() + offset, source.data_ptr() + offset, count)
    return target


def on_device(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor itself if it is there, and else a copy that the current stream will fill."""
    if tensor.device.type == device.type:
        return tensor
    return transfer(torch.empty_like(tensor, device=device), tensor)


def _ranges(start: int, size: int) -> Iterator[tuple[int, int]]:
    end = start + size
    while start < end:
        stop = min((start // _LARGEST_RANGE + 1) * _LARGEST_RANGE, end)
        yield start, stop - start
        start = stop


def _pin(device: torch.device, start: int, size: int) -> None:
    """A size of 0 releases the range."""
    if device.type == "xpu":
        return launcher().pin_host_memory(torch.xpu.current_stream(device).sycl_queue, start, size)
    cuda = torch.cuda.cudart()  # for the benchmarks
    status = cuda.cudaHostRegister(start, size, 0) if size else cuda.cudaHostUnregister(start)
    torch.cuda.check_error(int(status))


def _is_pinned(address: int) -> bool | None:
    """Asks Level Zero, since SYCL drops the driver's answer. None if no driver can tell."""
    loader = ctypes.CDLL("libze_loader.so.1")  # which a GPU's queue has started
    count, drivers, entry, answers = c_uint32(8), (c_void_p * 8)(), c_void_p(), []
    for driver in () if loader.zeDriverGet(byref(count), drivers) else drivers[: count.value]:
        if not loader.zeDriverGetExtensionFunctionAddress(c_void_p(driver), _FIND, byref(entry)):
            find = ctypes.CFUNCTYPE(c_uint32, c_void_p, c_void_p, c_void_p)(entry.value or 0)
            answers.append(not find(driver, address, byref(c_void_p())))
    return any(answers) if answers else None


def _release(device: torch.device, ranges: list[tuple[int, int]], owner: int) -> None:
    if device.type != "cpu" and os.getpid() == owner:
        torch.get_device_module(device).synchronize(device)  # a copy may still be on its way
        for start, _ in ranges:
            _pin(device, start, 0)
