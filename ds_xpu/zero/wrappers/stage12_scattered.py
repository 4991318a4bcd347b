"""The wrapper for ZeRO-1 and ZeRO-2 where our own reduction serves: see `reduction/scatter.py`."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ds_xpu.zero.changes import accessors
from ds_xpu.zero.changes.accessors import Fragment
from ds_xpu.zero.changes.edits import adopt
from ds_xpu.zero.reduction.saved_state import marked
from ds_xpu.zero.reduction.scatter import Scatter
from ds_xpu.zero.reduction.sums import Sums
from ds_xpu.zero.route import Route
from ds_xpu.zero.step.norm import GradientNorm, read_sums
from ds_xpu.zero.step.readback import Readback
from ds_xpu.zero.step.update import Shard, is_watched, update
from ds_xpu.zero.wire.wire import Wire
from ds_xpu.zero.wrappers.stage12 import Stage12
from ds_xpu.zero.wrappers.wrapper import PARTS, Part


class Stage12Scattered(Stage12):
    def __init__(self, engine: Any, route: Route, *args: Any, **kwargs: Any) -> None:
        self._interleaved: set[Part] = {"gradients"}  # the rest is in DeepSpeed's order
        self._has_new_sums = self._is_watched = self._is_in_checkpoint = False
        # Compressed weights lag behind their masters, so only a copy can show which were set.
        self._unedited: list[Tensor] | None = None
        super().__init__(engine, route, *args, **kwargs)
        self.wire = Wire(engine, kwargs["overlap_comm"] or route.has_our_offload)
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

    # The backward pass.

    def backward_prologue(self) -> None:
        super().backward_prologue()
        self._arrange(["gradients"], interleaved=True)
        self.scatter.begin(in_outer_task=True)

    def reduce_independent_p_g_buckets_and_remove_grads(self, param: Tensor, i: int) -> None:
        if self.is_in_backward:  # any other pass leaves its gradients to the next, or to the step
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
        """Each bucket carries its own check. But one rank's step hook changes what all send."""

        def note(counts: list[float]) -> None:
            self._is_watched = bool(counts[0])

        ours = torch.full((), float(is_watched(self.optimizer)), device=self.wire.device)
        self.readback.ask(ours, note, (self.wire.group,))

    def _read_gradients(self) -> GradientNorm:
        late = self.scatter.ask_if_late(self.readback)
        found = self._read_norm()
        if any(late):
            self._arrange(["gradients"], interleaved=True)
            self.scatter.send_late()
            found = self._read_norm()
        if not self.scatter.shares:
            raise RuntimeError("There is no gradient: call engine.backward before the step.")
        found = found._replace(overflow=found.norm == math.inf and self.check_grad_overflow)
        return found if self.compute_grad_norm else found._replace(norm=0.0)

    def _read_norm(self) -> GradientNorm:
        if not (self.check_grad_overflow or self.compute_grad_norm):
            self.readback.read()
            return GradientNorm(0.0, False)
        total = self.scatter.sums.square_sums(list(self.scatter.shares.values()))
        return read_sums(self.readback, {(self.dp_process_group,): total})

    def _update_groups(self, scale: float) -> None:
        # A hook sees the optimizer's tensors, and expects DeepSpeed's order.
        self._arrange(PARTS, interleaved=not self._is_watched)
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
        self._arrange(["masters", "moments"], interleaved=True)
        for index, layout in enumerate(self.scatter.layouts):
            ours = self._new_weights(index)
            for span in layout.spans:
                weights = span.rows(self.bit16_groups_flat[index], self.wire.ranks)
                if self.wire.quantizes_weights:
                    self.wire.gather_changes(span.first, span.held(ours), weights)
                else:
                    self.wire.gather(span.first, [span.held(ours)], [weights])
        self._copy_unedited()

    # Weights that the script sets.

    def _masters_and_weights(self) -> list[tuple[Tensor, Tensor]]:
        if "masters" not in self._interleaved:
            return super()._masters_and_weights()
        groups = zip(self.scatter.layouts, self.masters, self.bit16_groups_flat, strict=True)
        return [
            (span.held(master), span.row(flat, self.wire.rank))
            for layout, master, flat in groups
            for span in layout.spans
        ]

    def _adopt(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        if self._unedited is None:
            return super()._adopt(pairs)
        for (master, weight), unedited in zip(pairs, self._unedited, strict=True):
            adopt(master, weight, unedited)
            unedited.copy_(weight)

    def _copy_unedited(self) -> None:
        if self.wire.quantizes_weights:
            self._unedited = None  # first, so that there are never two copies
            self._unedited = [weight.detach().clone() for _, weight in self._masters_and_weights()]

    # `safe_get_*` and `safe_set_*`.

    def _link_all_hp_params(self) -> None:
        super()._link_all_hp_params()
        accessors.install(self, self.bit16_groups, with_gradients=True)

    def fragments(self, index: int, param: Any, part: Part) -> list[Fragment]:
        if part not in self._interleaved:
            return super().fragments(index, param, part)
        return self.scatter.fragments_of.get(param, [])

    def complete_gradients(self) -> None:
        """Sends what came too late for its bucket. Every rank must call it."""
        was_new, self._has_new_sums = self._has_new_sums, False
        if was_new and not self._is_stepping:
            readback = Readback()
            late = self.scatter.ask_if_late(readback)
            readback.read()
            if any(late):
                self.scatter.send_late()

    def drop_unsent_gradient(self, param: Any) -> None:
        self.scatter.drop_unsent(param)

    def gradient_of_group(self, index: int) -> Tensor:
        if index not in self.scatter.shares:
            raise ValueError("Gradients are only available after backward and before engine.step.")
        self.scatter.sums.expose()
        return self.scatter.shares[index]

    # DeepSpeed's order, for checkpoints.

    def _arrange(self, parts: Iterable[Part], interleaved: bool) -> None:
        """Puts these parts of the state in one order or the other. Every rank must call it."""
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

    def to_stock_order(self) -> None:
        self.adopt_edits_now()
        self._arrange(["masters", "moments"], interleaved=False)
        self._copy_unedited()
        self.edits.remember(*self.watched_weights())

    def checkpoint_event_prologue(self) -> None:
        self.wire.verify()  # the last gathers, whose weights are about to be saved
        self.to_stock_order()
        self._is_in_checkpoint = True

    def checkpoint_event_epilogue(self) -> None:
        self._is_in_checkpoint = False

    def state_dict(self) -> Any:
        saved = super().state_dict()
        if self.wire.ranks == 1 or not self._interleaved & {"masters", "moments"}:
            return saved
        return marked(saved, self.masters, self.scatter.bucket_size)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._arrange(["masters", "moments"], interleaved=False)
        super().load_state_dict(*args, **kwargs)

    def show_masters(self) -> None:
        """Keeps a checkpoint's compressed weights, so that a resumed run continues exactly."""
        if self.wire.quantizes_weights and self._is_in_checkpoint:
            self._copy_unedited()
        else:
            super().show_masters()

    def refresh_fp32_params(self) -> None:
        for master, weight in self._masters_and_weights():
            master.data.copy_(weight.data)
        self._unedited = None

    def update_lp_params(self) -> None:
        self._arrange(["masters", "moments"], interleaved=False)
        super().update_lp_params()
        self._unedited = None
