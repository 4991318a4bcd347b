"""A job with signal handlers, a cluttered working folder and a cache that goes away."""

import ctypes
import faulthandler
import os
import shutil
import signal
from pathlib import Path

import torch

from ds_xpu import ops, settings
from ds_xpu.runtime.kernels import launch_counts
from tests.rigs.worker import run_scenarios


def native_handlers():
    handlers = {}
    for number in signal.valid_signals():
        action = (ctypes.c_uint64 * 32)()
        ctypes.CDLL(None).sigaction(number, None, action)
        handlers[int(number)] = action[0]
    return handlers


def signals():
    received = []
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM):
        signal.signal(number, lambda number, frame: received.append(signal.Signals(number).name))
    faulthandler.enable()  # handlers that Python's signal module knows nothing of
    before = native_handlers()
    ops.lion_step([torch.ones(3)], [torch.ones(3)], [torch.ones(3)], lr=0.5, betas=(0.9, 0.9))
    changed = [number for number, handler in native_handlers().items() if handler != before[number]]
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM):
        os.kill(os.getpid(), number)
    return {"changed": changed, "received": received, "launches": launch_counts().total()}


def cold_build_amid_clutter():
    shutil.rmtree(settings.cache_dir())
    for name in ("random.py", "ctypes.py", "kernel.hpp", "pack.hpp"):
        Path(name).write_text("#error the working folder was read\nraise SystemExit(1)\n")
    os.environ["PYTHONPATH"] += os.pathsep  # an empty entry is the working folder too
    before = launch_counts().total()
    ops.lamb_step(*(torch.ones(3) for _ in range(4)), lr=0.5, betas=(0.9, 0.9), eps=1, step=1)
    return launch_counts().total() - before


run_scenarios({"signals": signals, "cold build": cold_build_amid_clutter})
