"""The compiled half of the device. Importing this registers it with torch's dispatcher."""

import ctypes

from tests.rigs.simulated_xpu.machine import Machine

machine = Machine.from_environment()
library = ctypes.CDLL(machine.library)
library.simulated_install.argtypes = [ctypes.c_int64]
library.simulated_set_fp64.argtypes = [ctypes.c_bool]
library.simulated_set_queue.argtypes = [ctypes.c_void_p, ctypes.c_void_p]
library.simulated_share_default_generator.argtypes = [ctypes.c_void_p]
