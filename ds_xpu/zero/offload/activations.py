"""What an activation checkpoint saves goes to pinned memory on a side stream, and returns early."""

import weakref
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ds_xpu.runtime.host_memory import host_empty, transfer
from ds_xpu.zero.wire.side_stream import SideStream, wait

LEAST_BYTES = 1 << 20
_SIZES_IN_A_DOUBLING = 8  # batches differ in length, and must still find a buffer that fits


class _Saved:
    def __init__(self, tensor: Tensor, room: Tensor, before: Any) -> None:
        self.on_host = room[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        self.device, self.before = tensor.device, before  # the layer's before it, weakly
        self.coming: tuple[Tensor, Any] | None = None  # with its event
        self.is_read = False


class _Offload:
    """One stream for both ways, so that a buffer is never written while it is read."""

    def __init__(self) -> None:
        self._stream = SideStream(overlaps=True)
        self._free: list[Tensor] = []
        self._last: Any = lambda: None

    def pack(self, tensor: Tensor) -> Any:
        is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
        if not is_plain or tensor.is_cpu or tensor.nbytes < LEAST_BYTES:
            return tensor
        # The layer may change its input in place, while the copy is still on its way.
        values = tensor.detach().clone(memory_format=torch.contiguous_format)
        room = self._buffer_for(values)
        saved = _Saved(values, room, self._last)
        weakref.finalize(saved, self._free.append, room)
        self._last, target = weakref.ref(saved), saved.on_host
        self._stream.run(lambda: transfer(target, values), values)
        return saved

    def unpack(self, saved: Any) -> Tensor:
        if type(saved) is not _Saved:
            return saved
        (tensor, event), saved.coming = saved.coming or self._fetch(saved), None
        wait(event)
        saved.is_read, before = True, saved.before()
        while before and before.is_read:  # a layer may have several inputs
            before = before.before()
        if before and not before.coming:
            before.coming = self._fetch(before)
        return tensor

    def _fetch(self, saved: _Saved) -> tuple[Tensor, Any]:
        tensor = torch.empty_like(saved.on_host, device=saved.device)
        return tensor, self._stream.run(lambda: transfer(tensor, saved.on_host), tensor)

    def _buffer_for(self, tensor: Tensor) -> Tensor:
        self._free.sort(key=len)
        for index, room in enumerate(self._free):
            if len(room) >= tensor.nbytes:
                return self._free.pop(index)
        del self._free[:1]  # the new one takes its place
        return host_empty(room_for(tensor.nbytes), torch.uint8, tensor.device, True)


def room_for(size: int) -> int:
    step = max((1 << size.bit_length() - 1) // _SIZES_IN_A_DOUBLING, 1)
    return size + -size % step


@cache
def _shared() -> _Offload:
    return _Offload()


def saved_on_host() -> torch.autograd.graph.saved_tensors_hooks:
    return torch.autograd.graph.saved_tensors_hooks(_shared().pack, _shared().unpack)
