"""A block's whole weights: one buffer for each type, which exists only while it is needed."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import Tensor

from ds_xpu.runtime.host_memory import on_device, transfer
from ds_xpu.zero.wire.buckets import Cut
from ds_xpu.zero.wire.lane import wait
from ds_xpu.zero.wire.wire import Wire

_ALIGNMENT = 64  # elements, so that matrix products find every weight aligned


def into_buckets(
    params: Sequence[Any], kind_of: Callable[[Any], Any], width: int
) -> Iterator[list[Cut]]:
    """Cuts of the parameters' partitions, at most `width` elements and one kind to a bucket."""
    by_kind = defaultdict(list)
    for param in params:
        by_kind[kind_of(param)].append(param)
    for alike in by_kind.values():
        bucket: list[Cut] = []
        room = width
        for param in alike:
            size = param.partition_numel()
            for start in range(0, size, width):
                cut = Cut(param, start, min(start + width, size))
                if cut.stop - start > room:
                    yield bucket
                    bucket, room = [], width
                bucket.append(cut)
                room -= cut.stop - start
        if bucket:
            yield bucket


class Block:
    def __init__(self, number: int, params: Sequence[Any], wire: Wire, bucket: int) -> None:
        self.number, self.params, self._wire = number, list(params), wire
        self.size = sum(param.ds_numel for param in params)
        width = max(bucket // wire.ranks, 1)
        self._buckets = list(into_buckets(params, lambda param: param.dtype, width))
        self.holders = 0  # the running modules that use it
        self.is_ahead = False  # it was fetched for a turn that has not come yet
        self.is_filled = False
        # Autograd's saved tensors are views of the buffers, and must find them filled again.
        self.is_saved = False
        self.is_exposed = False  # the script may hold views too, and may read them at any time
        self._buffers: list[Tensor] = []
        self._rows: dict[Any, Tensor] = {}  # each weight's room, with a row for each rank
        self._wholes: dict[Any, Tensor] = {}  # the same, in the weight's shape
        self._nothing = {param.dtype: param.data.new_empty(0) for param in params}
        self._shown: list[Any] = []
        self._versions: list[int] = []
        self._ready: Any = None

    @property
    def is_available(self) -> bool:
        return all(param.ds_status is ZeroParamStatus.AVAILABLE for param in self.params)

    @property
    def is_stale(self) -> bool:
        """`GatheredParameters` may have changed the partitions."""
        return self._versions != [param.ds_tensor._version for param in self.params]

    @torch.inference_mode(False)
    def fill(self, quantized: bool) -> None:
        """Every rank must call this together, whether or not it needs the block."""
        if self._is_its_partitions:
            self.is_filled = True
            return
        if not self._buffers:
            self._allocate()
        for buffer in () if self.is_filled else self._buffers:
            buffer.untyped_storage().resize_(buffer.nbytes)
        if self.is_filled and self.is_available:  # the script may have changed them in place
            rows = {param: torch.empty_like(each) for param, each in self._rows.items()}
        else:
            rows, self._versions = self._rows, [param.ds_tensor._version for param in self.params]
        self.is_filled = True
        self._ready = self._wire.lane.run(lambda: self._gather(rows, quantized))
        if rows is not self._rows:
            wait(self._ready)

    def show(self) -> None:
        """Points the parameters at the whole weights."""
        wait(self._ready)
        self._ready = None
        for param in self.params:
            if param.ds_status is not ZeroParamStatus.AVAILABLE:
                whole = self._wholes.get(param)
                if whole is None:
                    whole = param.ds_tensor.data[: param.ds_numel].view(param.ds_shape)
                param.data = whole
                param.ds_status = ZeroParamStatus.AVAILABLE
                self._shown.append(param)

    def release(self) -> None:
        if not self.is_filled:
            return
        wait(self._ready)  # before its memory goes to another tensor
        for param in self._shown:
            param.data = self._nothing[param.dtype]
            param.ds_status = ZeroParamStatus.NOT_AVAILABLE
        if self.is_saved and not self.is_exposed:
            for buffer in self._buffers:
                buffer.untyped_storage().resize_(0)
        else:  # whoever still has a view keeps the memory
            self._buffers, self._rows, self._wholes = [], {}, {}
        self._shown, self._ready = [], None
        self.is_filled = self.is_exposed = False

    @property
    def _is_its_partitions(self) -> bool:
        return self._wire.ranks == 1 and self.params[0].ds_tensor.device == self.params[0].device

    def _allocate(self) -> None:
        ranks = self._wire.ranks
        for dtype in dict.fromkeys(param.dtype for param in self.params):
            params = [param for param in self.params if param.dtype == dtype]
            sizes = [ranks * param.partition_numel() for param in params]
            starts = list(accumulate((-(-n // _ALIGNMENT) * _ALIGNMENT for n in sizes), initial=0))
            buffer = torch.empty(starts[-1], dtype=dtype, device=self._wire.device)
            self._buffers.append(buffer)
            for param, start, size in zip(params, starts, sizes, strict=False):
                self._rows[param] = buffer[start : start + size].view(ranks, size // ranks)
                self._wholes[param] = buffer[start : start + param.ds_numel].view(param.ds_shape)

    def _gather(self, rows: dict[Any, Tensor], quantized: bool) -> None:
        wire = self._wire
        for index, cuts in enumerate(self._buckets):
            pieces = [cut.of(cut.param.ds_tensor.data) for cut in cuts]
            outputs = [cut.of(rows[cut.param]) for cut in cuts]
            if wire.ranks == 1:
                for output, piece in zip(outputs, pieces, strict=True):
                    transfer(output[0], piece)
            else:
                pieces = [on_device(piece, wire.device) for piece in pieces]
                gather = wire.gather_codes if quantized else wire.gather
                gather(hash((self.number, index)), pieces, outputs)
