"""The collectives of our own reduction and gathering. `name` tells one bucket from another."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from deepspeed import comm as dist
from torch import Tensor

from ds_xpu.launch import known_values
from ds_xpu.launch.rank import tell
from ds_xpu.ops.core.pieces import Piece, joined, size_of
from ds_xpu.ops.quantizer import bucket as codec
from ds_xpu.zero.step.norm import current_device
from ds_xpu.zero.step.readback import Readback
from ds_xpu.zero.wire.checks import CHECK_SIZE, Checks
from ds_xpu.zero.wire.side_stream import SideStream

_TIMER = "ds_xpu_collectives"
# DeepSpeed's wrappers take longer than the call itself.
_DIRECT = {
    dist.all_gather_into_tensor: known_values.all_gather,
    dist.reduce_scatter_tensor: known_values.reduce_scatter,
}


class Wire:
    def __init__(self, engine: Any, overlaps: bool) -> None:
        self.group = engine.seq_data_parallel_group
        self.rank, self.ranks = dist.get_rank(self.group), dist.get_world_size(self.group)
        self.quantizes_gradients = self.ranks > 1 and engine.zero_quantized_gradients()
        self.quantizes_weights = self.ranks > 1 and engine.zero_quantized_weights()
        # One stream for all collectives, since they share a communicator.
        self.stream = SideStream(overlaps)
        self.bytes_sent = 0
        self._checks = Checks(self.group)
        self._timer = engine.timers(_TIMER) if engine.wall_clock_breakdown() else None
        self.device = current_device()

    def average(self, name: int, rows: Sequence[Sequence[Piece]], sent: Any, kept: Any) -> Tensor:
        """This rank's row, averaged. It travels in the type `sent`, and ends in `kept`."""
        size = sum(map(size_of, rows[0]))
        if self.ranks == 1:
            return joined(rows[0], self._empty(0, kept))
        call = self._checks.next_call(name)
        if self.quantizes_gradients:
            return self._average_codes(call, rows, size, kept)
        checked = zip(rows, self._checks.terms(call, sent, size), strict=True)
        pieces = list(chain(*([*row, check] for row, check in checked)))
        return self._average_bucket(call, joined(pieces, self._empty(0, sent)), size, kept)

    def average_columns(self, name: int, columns: list[Tensor], sent: Any, kept: Any) -> Tensor:
        """As `average`, from tensors that each have a row for every rank."""
        if self.ranks == 1 or self.quantizes_gradients:
            return self.average(name, list(zip(*columns, strict=True)), sent, kept)
        call, size = self._checks.next_call(name), sum(each.shape[1] for each in columns)
        checks = self._checks.terms(call, sent, size).contiguous()
        bucket = self._empty((self.ranks, size + checks.shape[1]), sent)
        torch.cat([*columns, checks], dim=1, out=bucket)
        return self._average_bucket(call, bucket.view(-1), size, kept)

    def gather(self, name: int, pieces: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Each output has a row for every rank's piece. The pieces have one type."""
        call, dtype = self._checks.next_call(name), outputs[0].dtype
        sizes = list(map(Tensor.numel, pieces))
        expected = self._checks.rows(call, dtype, sum(sizes))
        ours = joined([*pieces, expected[self.rank]], outputs[0])
        everyone = self._empty((self.ranks, len(ours)), dtype)
        self._send(dist.all_gather_into_tensor, everyone.view(-1), ours)
        found = self._empty(expected.shape, dtype)
        torch.split_with_sizes_copy(
            everyone, [*sizes, found.shape[1]], dim=1, out=[*outputs, found]
        )
        self._checks.compare("all-gather", found, expected)

    def gather_codes(self, name: int, pieces: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """As `gather`, in 8 bits. Our own row is rounded too, so that all ranks compute alike."""
        sizes = list(map(Tensor.numel, pieces))
        codes = self._gather_words(name, codec.encode([pieces], sum(sizes), pieces[0], CHECK_SIZE))
        values = outputs[0].new_empty(self.ranks, sum(sizes))
        codec.decode(codes, values, 8)
        torch.split_with_sizes_copy(values, sizes, dim=1, out=list(outputs))

    def gather_changes(self, name: int, wanted: Tensor, weights: Tensor) -> None:
        """Moves each row of `weights` towards what its rank wants, by 4-bit differences.

        What the codes miss is part of the next difference, so errors do not add up.
        """
        ours = codec.encode_difference(wanted, weights[self.rank], CHECK_SIZE)
        codec.decode(self._gather_words(name, ours), weights, 4)

    def report_to(self, readback: Readback) -> None:
        self.stream.join()
        self._checks.report_to(readback)

    def verify(self) -> None:
        """Outside a step. It waits for the device."""
        readback = Readback()
        self.report_to(readback)
        readback.read()

    def log_step(self) -> None:
        if self._timer:
            sent, self.bytes_sent, time = self.bytes_sent / 1e6, 0, self._timer.elapsed_total()
            tell(
                f"this step sent {sent:,.3f} MB, in {time:.2f} ms of collectives.", is_warning=False
            )

    def _average_bucket(self, call: int, bucket: Tensor, size: int, kept: torch.dtype) -> Tensor:
        scale, sent = 1 / self.ranks, bucket.dtype
        if sent == torch.float16:  # whose sum could overflow where its mean does not
            bucket.view(self.ranks, -1)[:, :size].mul_(scale)
        ours = self._empty(len(bucket) // self.ranks, sent)
        self._send(dist.reduce_scatter_tensor, ours, bucket)
        expected = self._checks.sums(call, sent, size)[self.rank]
        self._checks.compare("reduce-scatter", ours[size:].clone(), expected)
        return ours[:size].to(kept) if sent == torch.float16 else ours[:size].to(kept).mul_(scale)

    def _average_codes(
        self, call: int, rows: Sequence[Sequence[Piece]], size: int, kept: torch.dtype
    ) -> Tensor:
        tensors = (piece for piece in chain(*rows) if not isinstance(piece, int))
        codes = codec.encode(rows, size, next(tensors, self._empty(0, kept)), CHECK_SIZE)
        # The sender's number is added, to show whose row has come.
        expected = self._checks.rows(call, torch.int32)
        torch.add(expected, expected[self.rank], alpha=1000, out=codes[:, -CHECK_SIZE:])
        received = torch.empty_like(codes)
        self._send(dist.all_to_all_single, received, codes)
        expected = expected[self.rank].add(expected, alpha=1000)
        self._checks.compare("all-to-all", received[:, -CHECK_SIZE:].clone(), expected)
        mean = self._empty((1, size), kept)
        codec.decode(received, mean, 8)
        return mean[0]

    def _gather_words(self, name: int, ours: Tensor) -> Tensor:
        expected = self._checks.rows(self._checks.next_call(name), torch.int32)
        ours[0, -CHECK_SIZE:] = expected[self.rank]
        everyone = ours.new_empty(self.ranks, ours.shape[1])
        self._send(dist.all_gather_into_tensor, everyone.view(-1), ours[0])
        self._checks.compare("all-gather", everyone[:, -CHECK_SIZE:].clone(), expected)
        return everyone

    def _send(self, collective: Callable[..., Any], output: Tensor, ours: Tensor) -> None:
        self.bytes_sent += max(output.nbytes, ours.nbytes) // self.ranks * (self.ranks - 1)
        if not dist.comms_logger.enabled:
            collective = _DIRECT.get(collective, collective)
        if self._timer:
            self._timer.start()
        collective(output, ours, group=self.group)
        if self._timer:
            self._timer.stop()

    def _empty(self, shape: Any, dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)
