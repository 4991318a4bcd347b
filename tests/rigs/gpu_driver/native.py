"""queue.cpp, in a process that was started on the driver. Run as a script, it lists SYCL's GPUs."""

import ctypes
import os
from ctypes import c_bool, c_size_t, c_uint32, c_void_p


class KernelFacts(ctypes.Structure):
    _fields_ = tuple(
        (name, c_uint32)
        for name in ("arguments", "sub_group_size", "spilled", "private", "indirect_access")
    )


library = ctypes.CDLL(os.environ["GPU_DRIVER_RIG"])
library.open_queue.restype = library.allocate.restype = c_void_p
library.uses_v2_adapter.restype = c_bool
library.describe_kernel.restype = KernelFacts
library.copy_binary.argtypes = [c_void_p, c_void_p, c_size_t]

if __name__ == "__main__":
    uuids = ctypes.create_string_buffer(16 * 64)
    for index in range(library.list_gpus(uuids)):
        print(uuids.raw[16 * index :][:16].hex())
