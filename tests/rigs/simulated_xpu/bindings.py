"""Supplies the bindings that an XPU build has, so torch.xpu's own Python layer runs unchanged."""

from functools import partial

import torch
import torch.distributed as dist
from torch import _C

from ds_xpu.patches.gloo_shapes import accept_any_shape
from tests.rigs.simulated_xpu import devices, streams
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


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """torch's choice of a fused attention kernel has no entry for xpu in a CPU build."""
    # As on a Max, whose flash attention takes no mask or dropout. Arc A-series has none.
    is_plain = attn_mask is None and not dropout_p and query.dim() == 4
    fits_kernel = query.element_size() == 2 and query.shape[-1] == value.shape[-1] <= 192
    if is_plain and fits_kernel and devices.properties(0).has_fp64:
        flash = torch._scaled_dot_product_flash_attention_for_cpu
        return flash(query, key, value, 0.0, is_causal, scale=options.get("scale"))[0]
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    return torch._scaled_dot_product_attention_math(
        query, key, value, attn_mask, dropout_p, is_causal, **options
    )[0]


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

    for key in ("XPU", "AutogradXPU"):
        _aten.impl("scaled_dot_product_attention", _attention, key)
    _aten.impl("histc", _histogram, "XPU")
    for name in ("mm", "addmm", "bmm", "baddbmm"):
        for overload in ("dtype", "dtype_out"):
            _aten.impl(f"{name}.{overload}", partial(_in_wider_type, getattr(torch, name)), "XPU")
    dist.distributed_c10d._XCCL_AVAILABLE = True
    dist.distributed_c10d.ProcessGroupXCCL = ProcessGroupXCCL
    accept_any_shape()  # XCCL looks only at the number of elements
