"""The model state that stays for the whole job, and the host memory that offloading it takes."""

import math
from dataclasses import dataclass

from ds_xpu.zero.footprint.settings import Settings
from ds_xpu.zero.footprint.timeline import Timeline
from ds_xpu.zero.frozen.codes import BYTES_PER_WEIGHT

_NVME_BUFFERS = 4


@dataclass(frozen=True)
class Part:
    name: str
    size: float
    largest_tensor: float  # 0 where DeepSpeed keeps the model's own tensors
    offloaded_to: str | None = None


class State:
    def __init__(self, timeline: Timeline, settings: Settings) -> None:
        self._settings, self._passes = settings, settings.passes
        passes, trained = settings.passes, set(timeline.trainable)
        self.trainable = sum(timeline.sizes[place] for place in trained)
        self._frozen = sum(timeline.sizes) - self.trainable
        self.partition = self._share(self.trainable, from_stage=1)
        # DeepSpeed steps a partition whole, but stage 3 cuts it into groups of whole tensors.
        self.group = self.partition
        if passes.stage == 3:
            self.group = group = 0.0
            for place in timeline.trainable:
                if group >= settings.sub_group:
                    group = 0.0
                group += timeline.sizes[place] / passes.ranks
                self.group = max(self.group, group)

        frozen = (self._frozen - timeline.packed) * passes.weight + timeline.packed_bytes
        if passes.frozen_format:
            delicate = min(timeline.delicate, self._frozen)
            frozen = (self._frozen - delicate) * BYTES_PER_WEIGHT[passes.frozen_format]
            frozen += delicate * BYTES_PER_WEIGHT["int8"]
        self.bytes_per_frozen = frozen / max(self._frozen, 1)
        self._whole_model = self.trainable * passes.weight + frozen
        self.weights = self._share(self._whole_model, 3)
        staying = min(passes.frozen_on_card, self._share(frozen, 3))
        self.weights_on_card = staying if passes.weight_offload else self.weights
        self.weights_on_host = (self.weights - staying) * (passes.weight_offload == "cpu")
        self._is_flat = passes.stage > 0 or passes.weight < 4
        self.master = settings.master * self.partition if self._is_flat else 0
        # An interleaved master cannot be a view of the weights.
        shares_weights = passes.stage == 3 or (
            passes.fused and not passes.ours and settings.master == 2
        )
        are_together = not passes.optimizer_offload or (passes.ours and bool(passes.weight_offload))
        is_the_weight = shares_weights and settings.master == passes.weight and are_together
        self.optimizer = settings.moments * self.partition + (0 if is_the_weight else self.master)
        if passes.quantized_weights and passes.stage < 3:  # the copy that shows a script's edits
            self.weights = self.weights_on_card = self.weights + passes.weight * self.partition
        self.node_copy = 0.0
        if settings.node_copy_ranks > 1:
            self.node_copy = passes.weight * sum(timeline.sizes) / settings.node_copy_ranks

    def parts(self) -> list[Part]:
        passes, settings = self._passes, self._settings
        flat_weights = passes.weight * self._share(self.trainable, 3) if self._is_flat else 0
        gradients = passes.accumulator * self._share(self.trainable, 2)
        staying = self.weights_on_card if passes.weight_offload else 0
        parts = [
            Part("weights", self.weights - staying, flat_weights, passes.weight_offload),
            Part(
                "gradients",
                gradients,
                gradients if passes.stage == 3 else 0,
                passes.optimizer_offload if passes.stage >= 2 else None,
            ),
        ]
        if staying:
            parts.append(Part("frozen weights that stay", staying, 0))
        if self.node_copy:
            parts.append(Part("node's copy of weights", self.node_copy, 0))
        if (away := settings.offloaded_share) < 1:
            largest = settings.master * self.group if self._is_flat else 0
            parts.append(Part("optimizer state", self.optimizer * (1 - away), largest))
        if away > 0:
            home = passes.optimizer_offload if passes.stage == 3 else "cpu"
            parts.append(Part("optimizer state", self.optimizer * away, 0, home))
        return parts

    def host(self, ranks_on_the_node: int) -> int:
        """Bytes for a node."""
        # At stage 3, rank 0 gathers what trains in order to save it.
        once: float = self._passes.weight * self.trainable * (self._passes.stage == 3)
        if self._passes.ours and self._passes.optimizer_offload:  # in the gradients' memory
            once = max(once - self._passes.accumulator * self.partition * ranks_on_the_node, 0)
        return round(self._host_of_a_rank() * ranks_on_the_node + once)

    def saved(self) -> float:
        """The bytes of one of Trainer's checkpoints, which holds what trains and its state."""
        settings, weight = self._settings, self._passes.weight
        copies = 1 if self._passes.stage == 3 else 2  # below stage 3, DeepSpeed saves them too
        return self.trainable * (settings.master + settings.moments + copies * weight)

    def offloaded(self) -> float:
        """The bytes that a rank keeps on the host under our offload."""
        passes = self._passes
        state = self.optimizer + passes.accumulator * self.partition
        return self.weights_on_host + state * bool(passes.optimizer_offload)

    def _host_of_a_rank(self) -> float:
        passes, settings = self._passes, self._settings
        # Only stage 3 can load a model in pieces.
        loading = self._whole_model if passes.stage < 3 else 0
        if passes.weight_offload == "cpu" and not passes.frozen_format:
            loading = self.weights  # those that stay on the card go there later
        weights = self.weights_on_host
        if passes.ours or not passes.optimizer_offload:
            return max(loading, self.offloaded())
        sums = self._pinned(passes.accumulator * self.partition)
        if passes.stage < 3:
            master_and_gradient = 2 * self._pinned(self.master)
            new_weights = self._pinned(passes.weight * self.partition)
            moments = self.optimizer - self.master
            earlier_passes = sums if passes.accumulates else 0
            return max(loading, master_and_gradient + moments + new_weights + earlier_passes)
        group = self._pinned(settings.master * self.group)
        if passes.optimizer_offload == "nvme":
            return weights + sums + _NVME_BUFFERS * group
        kept = self.optimizer + group * self.partition / self.group
        return weights + sums + kept * settings.offloaded_share

    def _share(self, size: float, from_stage: int) -> float:
        return size / self._passes.ranks if self._passes.stage >= from_stage else size

    def _pinned(self, size: float) -> float:
        """torch rounds pinned memory up to a power of two."""
        return 2 ** math.ceil(math.log2(size)) if self._settings.pinned else size
