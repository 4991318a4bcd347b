"""torch.xpu's Stream and Event, with a real SYCL queue behind the streams."""

import atexit
import ctypes
import os
import time
from functools import cache

import torch

from tests.rigs.simulated_xpu.native import library

QUEUE_WAIT = "_ZN4sycl3_V15queue10wait_proxyERKNS0_6detail13code_locationE"


@cache
def sycl_queue():
    """Made on first use, so that a test which launches no kernel never starts SYCL."""
    from ds_xpu.runtime.install import active_runtime
    from ds_xpu.runtime.queues import host_queue

    queue = host_queue()
    wait = getattr(ctypes.CDLL(str(active_runtime().library)), QUEUE_WAIT)
    library.simulated_set_queue(queue, wait)
    # Freeing a tensor waits on the queue, which is gone at exit and has no threads after a fork.
    atexit.register(library.simulated_set_queue, None, wait)
    os.register_at_fork(after_in_child=library.simulated_forget_queue)
    return queue


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **existing):
        torch.xpu.init()
        if existing:
            return super().__new__(cls, **existing)
        index = torch.xpu._get_device_index(device, optional=True)
        return super().__new__(cls, torch.device("xpu", index), priority=priority)

    @property
    def sycl_queue(self):
        return sycl_queue()


class Event(torch.Event):
    def __new__(cls, enable_timing=False):  # an XPU's takes no more
        return super().__new__(cls, "xpu", enable_timing=enable_timing)

    def record(self, stream=None):
        super().record(stream)
        self._recorded_at = time.perf_counter()

    def elapsed_time(self, end_event):
        # torch.Event's own method refuses a subclass as its argument.
        return (end_event._recorded_at - self._recorded_at) * 1000
