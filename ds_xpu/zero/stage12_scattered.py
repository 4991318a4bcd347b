"""The wrapper for ZeRO-1 and ZeRO-2 where our own reduction serves: see `reduction/scatter.py`."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ds_xpu.zero.edits import adopt
from ds_xpu.zero.reduction.scatter import Scatter
from ds_xpu.zero.reduction.sums import Sums
from ds_xpu.zero.stage12 import Stage12
from ds_xpu.zero.step.norm import GradientNorm, read_sums
from ds_xpu.zero.step.readings import Readings
from ds_xpu.zero.step.update import Shard, is_watched, update
from ds_xpu.zero.wire.wire import Wire
from ds_xpu.zero.wrapper import PARTS, Part


class Stage12Scattered(Stage12):
    _streams = False  # whether state passes between the host and the device

    def __init__(self, engine: Any, fused: bool, *args: Any, **kwargs: Any) -> None:
        self._interleaved: set[Part] = {"gradients"}  # the rest is in DeepSpeed's order
        self._interleave_on_reload: set[Part] = set()
        self._has_new_sums = False
        super().__init__(engine, fused, *args, **kwargs)
        self.wire = Wire(engine, kwargs["overlap_comm"] or self._streams)
        self.scatter = Scatter(self, engine.module, self.wire, self._new_sums(), self._new_share)
        self.contiguous_gradients = self.overlap_comm = False  # so DeepSpeed allocates no bucket

    def destroy(self) -> None:
        self.scatter.arrivals.stop_watching()
        super().destroy()

    def _new_sums(self) -> Sums:
        return Sums()

    def _new_share(self, index: int) -> Tensor:
        master = self.single_partition_of_fp32_groups[index]
        return torch.empty_like(master, dtype=self.gradient_accumulation_dtype)

    def _share_masters(self) -> None:
        """An interleaved master is no run of the weights."""

    # The backward pass.

    def _watch_for_repeats(self) -> None:
        """`Scatter` takes any number of gradients."""

    def backward_prologue(self) -> None:
        super().backward_prologue()
        self._arrange(["gradients"], interleaved=True)
        self.scatter.begin(in_outer_task=True)

    def reduce_independent_p_g_buckets_and_remove_grads(self, param: Tensor, i: int) -> None:
        self.scatter.add(param)

    def independent_gradient_partition_epilogue(self) -> None:
        self.scatter.finish()
        self._has_new_sums = True
        self._release_ipg_buffers()

    def finalize_gradient_accumulation_boundary(self) -> None:
        """The step does all that is left."""

    def discard_gradients(self) -> None:
        super().discard_gradients()
        self._forget_sums()

    def _forget_sums(self) -> None:
        self.scatter.discard()
        self._interleaved.add("gradients")
        self._has_new_sums = False

    # The step.

    def fused_step(self) -> None:
        super().fused_step()
        self._forget_sums()
        self.wire.log_step()

    def check_ranks(self) -> None:
        """Each bucket carries its own check."""

    def _read_gradients(self) -> GradientNorm:
        if not self.scatter.shares and not self._has_new_sums:
            raise RuntimeError("There is no gradient: call engine.backward before the step.")
        late = self._complete_sums(self.readings)
        found = self._read_norm()
        if any(late):
            self.scatter.send_late()
            found = self._read_norm()
        found = found._replace(overflow=found.norm == math.inf and self.check_grad_overflow)
        return found if self.compute_grad_norm else found._replace(norm=0.0)

    def _complete_sums(self, readings: Readings) -> list[float]:
        was_new, self._has_new_sums = self._has_new_sums, False
        return self.scatter.ask_if_late(readings) if was_new else []

    def _read_norm(self) -> GradientNorm:
        if not (self.check_grad_overflow or self.compute_grad_norm):
            self.readings.read()
            return GradientNorm(0.0, False)
        total = self.scatter.sums.square_sums(list(self.scatter.shares.values()))
        return read_sums(self.readings, {(self.dp_process_group,): total})

    def _update_groups(self, scale: float) -> None:
        # A hook sees the optimizer's tensors, and may ask `safe_get_*` about them.
        self._arrange(PARTS, interleaved=not is_watched(self.optimizer))
        self._show_gradients()
        super()._update_groups(scale)

    def _update(self, index: int, scale: float) -> None:
        master, grad = (
            self.single_partition_of_fp32_groups[index],
            self.scatter.shares[index],
        )
        update(
            self.optimizer, [Shard(self.optimizer.param_groups[0], master, [grad], master)], scale
        )

    def _new_weights(self, index: int) -> Tensor:
        """This rank's share of them, interleaved."""
        return self.single_partition_of_fp32_groups[index]

    def _share_weights(self) -> None:
        self._forget_sums()
        self._arrange(["masters"], interleaved=True)
        for index, layout in enumerate(self.scatter.layouts):
            ours = self._new_weights(index)
            for span in layout.spans:
                weights = span.rows(self.bit16_groups_flat[index], self.wire.ranks)
                if self.wire.quantizes_weights:
                    self.wire.gather_changes(span.first, span.held(ours), weights)
                else:
                    self.wire.gather(span.first, [span.held(ours)], [weights])

    # DeepSpeed's order, for whoever else reads or writes the state.

    def settle(self, parts: Iterable[Part] = PARTS) -> None:
        super().settle(parts)
        if self._is_stepping:
            return
        if "gradients" in parts:
            readings = Readings()
            late = self._complete_sums(readings)
            readings.read()
            if any(late):
                self.scatter.send_late()
            self.scatter.sums.expose()
        self._arrange(parts, interleaved=False)
        if "gradients" in parts:
            self._show_gradients()

    def _arrange(self, parts: Iterable[Part], interleaved: bool) -> None:
        moving = [part for part in parts if (part in self._interleaved) != interleaved]
        for part in moving:
            for index, layout in enumerate(self.scatter.layouts):
                for tensor in self._tensors(part, index):
                    layout.exchange(tensor, self.wire)
            self._interleaved ^= {part}
        if moving:
            self.wire.verify()

    def _tensors(self, part: Part, index: int) -> list[Tensor]:
        master = self.single_partition_of_fp32_groups[index]
        if part == "masters":
            return [master]
        if part == "gradients":
            return [each for group, each in self.scatter.shares.items() if group == index]
        state = self.optimizer.state.get(master, {})
        return [state[key] for key in sorted(state) if getattr(state[key], "ndim", 0)]

    def _show_gradients(self) -> None:
        """As `safe_get_full_grad` looks them up: a piece for each parameter."""
        for index, sums in (
            self.scatter.shares.items() if "gradients" not in self._interleaved else ()
        ):
            ours = (param for param in self.bit16_groups[index] if param._hp_mapping is not None)
            places = {p._index_in_param_group: p._hp_mapping.hp_fragment_address for p in ours}
            self.averaged_gradients[index] = [
                sums.narrow(0, places[at].start, places[at].numel) if at in places else None
                for at in range(max(places, default=-1) + 1)
            ]

    def adopt_edits(self) -> None:
        if "masters" not in self._interleaved:
            return super().adopt_edits()
        for index, layout in enumerate(self.scatter.layouts):
            master, flat = self.single_partition_of_fp32_groups[index], self._whole_weights(index)
            for span in layout.spans:
                adopt(span.held(master), span.rows(flat, self.wire.ranks)[self.wire.rank])

    def refresh_fp32_params(self) -> None:
        self._interleaved.discard("masters")  # which are now copied from the weights
        super().refresh_fp32_params()

    def update_lp_params(self) -> None:
        self._arrange(["masters"], interleaved=False)
        super().update_lp_params()

    def offload_states(self, *args: Any, **kwargs: Any) -> None:
        self._interleave_on_reload |= self._interleaved - {"gradients"}
        self.settle(["masters", "moments"])
        super().offload_states(*args, **kwargs)

    def reload_states(self, *args: Any, **kwargs: Any) -> None:
        """Everything comes back as it was."""
        super().reload_states(*args, **kwargs)
        parts, self._interleave_on_reload = sorted(self._interleave_on_reload), set()
        self._arrange(parts, interleaved=True)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._arrange(["masters", "moments"], interleaved=False)
        super().load_state_dict(*args, **kwargs)
        if self.wire.quantizes_weights:
            self.edits.remember(*self.watched_weights())

    def state_dict(self) -> Any:
        self.wire.verify()  # the last gathers, whose weights are about to be saved
        return super().state_dict()

    def show_masters(self) -> None:
        """4-bit differences leave the weights a little behind, and a resumed run must be too."""
        if not self.wire.quantizes_weights:
            super().show_masters()
