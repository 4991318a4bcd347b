"""Intel's real GPU driver, with no GPU, under the SYCL runtime that torch 2.13 pins.

In this mode the driver describes a chosen GPU, compiles for it and accepts every command.
It executes nothing, so it shows what a card would be asked to do and never what it would compute.
"""

import sys
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

from tests.rigs.tools import TOOLS, require_path, shared_library

LIBRARY_VARIABLE = "GPU_DRIVER_RIG"
# The driver's name for each, and its slices, cores in a slice and engines in a core.
GPUS = {
    "Max": ("pvc", "8x4x8"),
    "Arc A": ("dg2", "8x4x16"),
    "Battlemage": ("bmg", "5x4x8"),
    "Panther Lake": ("ptl-h", "2x6x8"),
}
_HERE = Path(__file__).parent
LISTING_SCRIPT = _HERE / "native.py"
_DRIVER, _RUNTIME = TOOLS / "gpu-driver/usr", TOOLS / "sycl-2026.0"
_LIBRARIES = _DRIVER / "lib/x86_64-linux-gnu"


def pinned_runtime():
    """The folder that, on PYTHONPATH, makes that runtime the installed one."""
    require_path(_RUNTIME / "lib", ".ci/install-kernels.sh")
    return next(_RUNTIME.glob("lib/python*/site-packages"))


@contextmanager
def driver(gpu, cards=1, tiles=1):
    """Gives variables for a child process. Started as `sys.executable`, it finds these GPUs."""
    product, shape = GPUS[gpu]
    variables = {
        "GPU_DRIVER_LIBRARIES": str(require_path(_LIBRARIES, ".ci/install-gpu-driver.sh")),
        "GPU_DRIVER_PYTHON": sys.executable,
        LIBRARY_VARIABLE: str(_build_library()),
        # Or the loader would list the driver only if the system has a file of the same name.
        "ZE_ENABLE_ALT_DRIVERS": str(_LIBRARIES / "libze_intel_gpu.so.1"),
        "NEOReadDebugKeys": "1",
        "ProductFamilyOverride": product,
        "HardwareInfoOverride": shape,
        "CreateMultipleRootDevices": str(cards),
        "CreateMultipleSubDevices": str(tiles if tiles > 1 else 0),
        "SetCommandStreamReceiver": "5",  # the one that drops commands
        "UseAubStream": "0",
        # Both need memory that only a kernel driver can map.
        "UseExternalAllocatorForSshAndDsh": "0",
        "UseBindlessMode": "0",
        # Compiling is most of the cost, and both adapters ask for the same.
        "NEO_CACHE_PERSISTENT": "1",
        "NEO_CACHE_DIR": str(_work_folder()),
    }
    with patch.object(sys, "executable", str(_HERE / "python")):
        yield variables


def _work_folder():
    (folder := _DRIVER.with_name("built")).mkdir(exist_ok=True)
    return folder


@cache
def _build_library():
    pinned_runtime()
    source = _HERE / "queue.cpp"
    includes = [_RUNTIME / "include", _RUNTIME / "include/sycl", _DRIVER / "include"]
    arguments = ["-w", *(f"-I{folder}" for folder in includes), source]
    arguments += [_RUNTIME / "lib/libsycl.so.9", _LIBRARIES / "libze_loader.so.1"]
    arguments.append(f"-Wl,-rpath,{_RUNTIME / 'lib'}")
    return shared_library("gpu_driver_queue", arguments, source.read_text())
