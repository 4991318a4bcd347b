"""Supplies the bindings that an XPU build has, so torch.xpu's own Python layer runs unchanged."""

from functools import partial

import torch
import torch.distributed as dist
from torch import _C

from ds_xpu.patches.gloo_shapes import accept_any_shape
from tests.rigs.simulated_xpu import attention, devices, streams
from tests.rigs.simulated_xpu.native import library, machine

# Its registrations last as long as the object does.
_aten = torch.library.Library("aten", "IMPL")


class ProcessGroupXCCL:
    """Gloo, registered for xpu alone, so that a CPU tensor is refused as it is by XCCL."""

    Options = dist.ProcessGroupGloo._Options

    def __new__(cls, store, rank, size, options=None):
        return dist.ProcessGroupGloo(store, rank, size)


def _current_stream(index):
    stream = _C._accelerator_getStream(index)
    return stream.stream_id, stream.device_index, stream.device_type


def _exchange_device(index):
    return -1 if index < 0 else _C._accelerator_exchangeDevice(index)


def _histogram(values, bins=100, min=0, max=0):
    """A GPU counts integers too, as Transformers' experts need. The CPU's kernel does not."""
    exact = values.cpu() if values.is_floating_point() else values.cpu().double()
    return torch.histc(exact, bins, min, max).to(values.dtype).to(values.device)


def _in_wider_type(product, *arguments, out=None, **options):
    """A GPU multiplies 16-bit matrices into fp32, as TRL's loss asks. The CPU does not."""
    *matrices, out_dtype = arguments
    result = product(*(matrix.to(out_dtype) for matrix in matrices), **options)
    return result if out is None else out.copy_(result)


BINDINGS = {
    "init": devices.start_runtime,
    "getDeviceCount": lambda: len(devices.visible_cards()),
    "getDevice": _C._accelerator_getDeviceIndex,
    "setDevice": _C._accelerator_setDeviceIndex,
    "exchangeDevice": _exchange_device,
    "maybeExchangeDevice": _exchange_device,
    "canDeviceAccessPeer": lambda device, peer: True,
    "getArchFlags": lambda: "pvc",
    "synchronize": _C._accelerator_synchronizeDevice,
    "getCurrentStream": _current_stream,
    "getCurrentRawStream": lambda index: streams.sycl_queue(),
    "setStream": lambda **stream: _C._accelerator_setStream(torch.Stream(**stream)),
    "isCurrentStreamCapturing": lambda: False,
    "emptyCache": _C._accelerator_emptyCache,
    "memoryStats": _C._accelerator_getDeviceStats,
    "getMemoryInfo": _C._accelerator_getMemoryInfo,
    "resetPeakMemoryStats": _C._accelerator_resetPeakStats,
    "resetAccumulatedMemoryStats": _C._accelerator_resetAccumulatedStats,
}


def install():
    library.simulated_install(machine.memory)
    devices.set_fp64(machine.fp64)
    devices.visible_cards()

    _C._has_xpu = True
    for name, function in BINDINGS.items():
        setattr(_C, f"_xpu_{name}", function)
    # torch.xpu bound these names while it still had no bindings.
    xpu = torch.xpu
    xpu._exchange_device = xpu._maybe_exchange_device = _exchange_device
    xpu._get_device_properties = devices.properties
    xpu.graphs._xpu_isCurrentStreamCapturing = BINDINGS["isCurrentStreamCapturing"]
    xpu.Stream = xpu.streams.Stream = streams.Stream
    xpu.Event = xpu.streams.Event = streams.Event

    attention.install(_aten)
    _aten.impl("histc", _histogram, "XPU")
    for name in ("mm", "addmm", "bmm", "baddbmm"):
        for overload in ("dtype", "dtype_out"):
            _aten.impl(f"{name}.{overload}", partial(_in_wider_type, getattr(torch, name)), "XPU")
    dist.distributed_c10d._XCCL_AVAILABLE = True
    dist.distributed_c10d.ProcessGroupXCCL = ProcessGroupXCCL
    accept_any_shape()  # XCCL looks only at the number of elements
