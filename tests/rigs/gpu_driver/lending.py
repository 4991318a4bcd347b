"""Gives the simulated `xpu` device the driver's queue, and addresses like those of its memory."""

import ctypes
import re

import torch

from tests.rigs.gpu_driver.native import library
from tests.rigs.simulated_xpu import streams

_HOST_ADDRESS_BITS = 47
# The device is otherwise the host, where a wait would leave no mark in the driver's trace.
_READING_BACK = ("_local_scalar_dense", "equal", "nonzero", "masked_select")
_aten = torch.library.Library("aten", "IMPL")


def lend():
    """Returns the queue. torch's own operators still compute, on the host; kernels do not."""
    queue = ctypes.c_void_p(library.open_queue())
    streams.sycl_queue = lambda: queue.value
    high_bits = library.allocate(queue) >> _HOST_ADDRESS_BITS << _HOST_ADDRESS_BITS
    host_address = torch.Tensor.data_ptr

    def device_address(tensor):
        address = host_address(tensor)
        return address | high_bits if tensor.is_xpu and address else address

    torch.Tensor.data_ptr = device_address

    for name in _READING_BACK:
        _wait_before(name, lambda *_: True, queue)
    _wait_before("copy_", _copy_blocks, queue)
    for owner in (torch.xpu, streams.Stream, streams.Event):
        owner.synchronize = lambda *_: library.wait_for(queue)
    return queue


def _copy_blocks(target, source, non_blocking=False):
    on_host = [tensor for tensor in (target, source) if not tensor.is_xpu]
    return any(not (non_blocking and tensor.is_pinned()) for tensor in on_host)


def _wait_before(name, blocks, queue):
    original = torch.library.get_kernel(f"aten::{name}", "XPU")

    def call(keys, *arguments, **options):
        if blocks(*arguments, **options):
            library.wait_for(queue)
        return original.call_boxed(keys, *arguments, **options)

    _aten.impl(name, call, "XPU", with_keyset=True, allow_override=True)


def describe(kernel):
    """What the driver says of a loaded kernel, and what the compiler told the driver."""
    facts = library.describe_kernel(kernel)
    binary = ctypes.create_string_buffer(library.copy_binary(kernel, None, 0))
    library.copy_binary(kernel, binary, len(binary))
    (info,) = re.findall(rb"\nkernels:[^\0]*", binary.raw)
    return {name: getattr(facts, name) for name, _ in facts._fields_} | {"info": info.decode()}
