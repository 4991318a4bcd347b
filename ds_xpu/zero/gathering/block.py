"""A block's whole weights, which exist only while they are needed.

Releasing a block only drops our references. Whoever still has a view of a weight keeps its memory.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from deepspeed.runtime.zero.partition_parameters import (
    DS_Z3_GATHERED_PARAM_CONTEXT_DEPTH_ATTR,
    ZeroParamStatus,
)
from torch import Tensor

from ds_xpu.runtime.host_memory import on_device, transfer
from ds_xpu.zero.frozen import codes
from ds_xpu.zero.wire.buckets import Cut
from ds_xpu.zero.wire.side_stream import wait
from ds_xpu.zero.wire.wire import Wire

AVAILABLE, NOT_AVAILABLE = ZeroParamStatus.AVAILABLE, ZeroParamStatus.NOT_AVAILABLE


def is_held_by_script(param: Any) -> bool:
    """Whether it is inside `GatheredParameters`, which will partition it again."""
    return DS_Z3_GATHERED_PARAM_CONTEXT_DEPTH_ATTR in vars(param)


def _mark(param: Any) -> tuple[int, int]:
    """Changes with a write in place, and with `param.data = ...`."""
    return param._version, param.data_ptr()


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
        self._encoded = [param for param in params if codes.packed_of(param) is not None]
        self._plain = [param for param in params if codes.packed_of(param) is None]
        self._buckets = list(into_buckets(self._plain, lambda param: param.dtype, width))
        self.holders = 0  # the running modules that use it
        self.is_ahead = False  # it was fetched for a turn that has not come yet
        self.is_filled = False
        # By the parameter's id, since a tensor's own hash is slow.
        self.wholes: dict[int, Tensor] = {}
        self._nothing = {param.dtype: param.data.new_empty(0) for param in params}
        self._shown: dict[int, tuple[Any, tuple[int, int]]] = {}  # with its mark at the time
        self._versions: list[int] = []  # of the partitions, when they were gathered
        self._ready: Any = None

    @property
    def is_available(self) -> bool:
        return all(param.ds_status is AVAILABLE for param in self.params)

    @property
    def is_stale(self) -> bool:
        """Whether `GatheredParameters` has changed a partition since it was gathered."""
        return self.is_filled and self._versions != self._partition_versions()

    @torch.inference_mode(False)
    def fill(self, quantized: bool) -> None:
        """Gathers the weights. Every rank must call this together, whether it needs them or not."""
        rows = {id(param): self._room_for(param) for param in self.params}
        ready = self._wire.stream.run(lambda: self._gather(rows, quantized))
        if self.is_filled:  # only other ranks needed it
            return wait(ready)
        self.is_filled, self._ready, self._versions = True, ready, self._partition_versions()
        for param in self.params:
            whole = rows[id(param)]
            if whole.numel() > param.ds_numel:
                whole = whole.view(-1)[: param.ds_numel]
            self.wholes[id(param)] = whole.view(param.ds_shape)

    def show(self) -> None:
        """Points the parameters at the whole weights."""
        wait(self._ready)
        self._ready = None
        for param in self.params:
            if param.ds_status is not AVAILABLE:
                param.data, param.ds_status = self.wholes[id(param)], AVAILABLE
                self._shown[id(param)] = param, _mark(param)

    def keep_edits(self) -> None:
        """Writes to its partition each weight that was changed or replaced while it was whole."""
        for key, (param, mark) in self._shown.items():
            if _mark(param) != mark and not is_held_by_script(param):
                self.write_back(param)
                self._shown[key] = param, _mark(param)

    def write_back(self, param: Any) -> None:
        if param.ds_status is AVAILABLE:
            was_stale, ours = self.is_stale, self.own_part(param)
            if codes.packed_of(param) is None:
                param.ds_tensor.detach()[: len(ours)].copy_(ours)
            else:
                codes.rewrite(param, ours)
            if not was_stale:
                self._versions = self._partition_versions()

    def own_part(self, param: Any) -> Tensor:
        """What this rank's partition holds of an available weight."""
        size = param.partition_numel()
        return param.data.reshape(-1)[size * self._wire.rank :][:size]

    def release(self) -> None:
        wait(self._ready)  # before its memory goes to another tensor
        for param, _ in self._shown.values():
            if not is_held_by_script(param):
                self.hide(param)
        self.wholes, self._shown, self._ready, self.is_filled = {}, {}, None, False

    def hide(self, param: Any) -> None:
        param.data, param.ds_status = self._nothing[param.dtype], NOT_AVAILABLE

    def _partition_versions(self) -> list[int]:
        return [param.ds_tensor._version for param in self.params]

    def _is_whole_already(self, param: Any) -> bool:
        ours = param.ds_tensor
        return self._wire.ranks == 1 and ours.device == param.device and ours.dtype == param.dtype

    def _room_for(self, param: Any) -> Tensor:
        """With a row for each rank, if there are several."""
        if self._is_whole_already(param):
            return param.ds_tensor.data
        ranks, size = self._wire.ranks, param.ds_tensor.ds_numel
        shape = (ranks, size) if ranks > 1 else (size,)
        return torch.empty(shape, dtype=param.dtype, device=self._wire.device)

    def _gather(self, rows: dict[int, Tensor], quantized: bool) -> None:
        wire = self._wire
        for index, param in enumerate(self._encoded):
            self._gather_codes(hash((self.number, -2 - index)), param, rows[id(param)])
        if wire.ranks == 1:
            for param in self._plain:
                if not self._is_whole_already(param):
                    transfer(rows[id(param)], param.ds_tensor.data)
            return
        gather = wire.gather_codes if quantized else wire.gather
        for index, cuts in enumerate(self._buckets):
            pieces = [on_device(cut.of(cut.param.ds_tensor.data), wire.device) for cut in cuts]
            outputs = [cut.of(rows[id(cut.param)]) for cut in cuts]
            gather(hash((self.number, index)), pieces, outputs)

    def _gather_codes(self, name: int, param: Any, rows: Tensor) -> None:
        ours, kind = param.ds_tensor, codes.format_of(param)
        packed = on_device(ours.ds_xpu_packed, self._wire.device)
        if self._wire.ranks > 1:
            words = packed.new_empty(self._wire.ranks, len(packed) // 4, dtype=torch.int32)
            self._wire.gather(name, [packed.view(torch.int32)], [words])
            for row, theirs in zip(rows, words.view(torch.uint8), strict=True):
                codes.decode_into(row, theirs, kind)
        elif packed is ours.ds_xpu_packed:
            codes.DECODERS[kind](rows, ours, ours.ds_quant_scale)
        else:
            codes.decode_into(rows, packed, kind)
