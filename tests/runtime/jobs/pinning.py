"""Offload's host memory on Intel's GPU driver, which is asked what it has pinned."""

import ctypes
from ctypes import byref, c_uint32, c_void_p
from unittest.mock import patch

import torch

from ds_xpu.runtime import host_memory
from ds_xpu.runtime.launcher import launcher
from tests.rigs.gpu_driver import lending, trace
from tests.rigs.gpu_driver.native import library
from tests.rigs.worker import notices, report

DEVICE, QUEUE, RANGE = torch.device("xpu", 0), lending.lend(), 1 << 20
loader, driver, function = ctypes.CDLL("libze_loader.so.1"), c_void_p(), c_void_p()
loader.zeDriverGet(byref(c_uint32(1)), byref(driver))
name = b"zexDriverGetHostPointerBaseAddress"
loader.zeDriverGetExtensionFunctionAddress(driver, name, byref(function))
find_start = ctypes.CFUNCTYPE(c_uint32, c_void_p, c_void_p, c_void_p)(function.value)


def pinned_from(address):
    """Where the pinned range with this address starts, or None."""
    start = c_void_p()
    return None if find_start(driver, address, byref(start)) else start.value


host_memory._LARGEST_RANGE = RANGE
plain = host_memory.host_empty(RANGE, torch.uint8, DEVICE, pinned=False)
tensor = host_memory.host_empty(3 * RANGE + 5, torch.uint8, DEVICE, pinned=True)
addresses = range(tensor.data_ptr(), tensor.data_ptr() + len(tensor), 4096)
starts = set(map(pinned_from, addresses))
on_the_card = library.allocate(QUEUE)
with trace.recording() as calls:
    launcher().copy_bytes(QUEUE.value, on_the_card, tensor.data_ptr(), 64)
    launcher().copy_bytes(QUEUE.value, tensor.data_ptr(), on_the_card, 64)
del tensor
with notices() as quiet:
    host_memory.host_empty(RANGE, torch.uint8, DEVICE, pinned=True)
with notices() as warned, patch.object(host_memory, "_pin"):
    host_memory.host_empty(RANGE, torch.uint8, DEVICE, pinned=True)
report(
    {
        "unpinned": pinned_from(plain.data_ptr()),
        "warnings": [quiet, warned],
        "starts": list(starts),
        "after release": list(set(map(pinned_from, addresses))),
        "copies": [(call.result, call.name) for call in calls],
    }
)
