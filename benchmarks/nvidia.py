"""Lets ds_xpu.ops take CUDA tensors, as a measuring instrument: only the last step differs.

Importing it is enough, so `DS_XPU_TEST_DEVICE=cuda pytest -p benchmarks.nvidia` tests on the GPU.
"""

from functools import cache
from typing import Any

import cupy
import numpy
import torch

from benchmarks import ptx
from ds_xpu.runtime.programs import Program
from ds_xpu.runtime.queues import OPENERS, Geometry
from ds_xpu.runtime.spirv import SYMBOL_PREFIX


class PtxQueue:
    gpu: str | None = None

    def __init__(self, device: torch.device) -> None:
        self._device = device
        properties: Any = torch.cuda.get_device_properties(device)
        self.geometry = Geometry(
            False, properties.multi_processor_count, properties.max_threads_per_block
        )

    def load(self, program: Program, name: str) -> Any:
        symbol = SYMBOL_PREFIX + name
        (text,) = (text for text in ptx.modules(program) if f".entry {symbol}(" in text)
        return _module(text).get_function(symbol)

    def launch(self, kernel: Any, arguments: bytes, work_groups: int, items: int) -> None:
        # CuPy passes a one-element array by value.
        by_value = numpy.frombuffer(arguments, dtype=f"V{len(arguments)}")
        # As on an XPU, the current stream: ZeRO-3 dequantizes on one of its own.
        with _stream(torch.cuda.current_stream(self._device).cuda_stream):
            kernel((work_groups,), (items,), (by_value,))


@cache
def _module(text: str) -> Any:
    module = cupy.cuda.function.Module()
    module.load(text.encode())
    return module


@cache
def _stream(address: int) -> Any:
    return cupy.cuda.ExternalStream(address) if address else cupy.cuda.Stream.null


OPENERS["cuda"] = PtxQueue
