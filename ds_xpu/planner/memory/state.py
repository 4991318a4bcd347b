"""The model state that stays for the whole job, and the host memory that offloading it takes."""

import math
from dataclasses import dataclass

from ds_xpu.planner.memory.layout import Layout
from ds_xpu.planner.memory.timeline import Timeline

_BYTES_OF_INT8 = 1.004  # with a scale for each group
_NVME_BUFFERS = 4


@dataclass(frozen=True)
class Part:
    name: str
    size: float
    largest_tensor: float  # 0 where DeepSpeed keeps the model's own tensors
    offloaded_to: str | None = None


class State:
    def __init__(self, timeline: Timeline, layout: Layout) -> None:
        self._layout, self._traffic = layout, layout.traffic
        traffic, trained = layout.traffic, set(timeline.trainable)
        self.trainable = sum(timeline.sizes[place] for place in trained)
        self._frozen = sum(timeline.sizes) - self.trainable
        self.partition = self._share(self.trainable, from_stage=1)
        # DeepSpeed steps a partition whole, but stage 3 cuts it into groups of whole tensors.
        self.group = self.partition
        if traffic.stage == 3:
            self.group = group = 0.0
            for place in timeline.trainable:
                group = group * (group < layout.sub_group) + timeline.sizes[place] / traffic.ranks
                self.group = max(self.group, group)

        frozen_bytes = _BYTES_OF_INT8 if traffic.int8_frozen else traffic.weight
        self.weights = self._share(self.trainable * traffic.weight + self._frozen * frozen_bytes, 3)
        self._is_flat = traffic.stage > 0 or traffic.weight < 4
        self.master = layout.master * self.partition * self._is_flat
        shares_weights = traffic.stage == 3 or (traffic.fused and layout.master == 2)
        is_the_weight = (
            shares_weights and layout.master == traffic.weight and not traffic.optimizer_home
        )
        self.optimizer = self.master * (not is_the_weight) + layout.moments * self.partition
        self.node_copy = 0.0
        if layout.node_copy_ranks > 1:
            self.node_copy = traffic.weight * sum(timeline.sizes) / layout.node_copy_ranks

    def parts(self) -> list[Part]:
        traffic, layout = self._traffic, self._layout
        flat_weights = traffic.weight * self._share(self.trainable, 3) * self._is_flat
        gradients = traffic.accumulator * self._share(self.trainable, 2)
        parts = [
            Part("weights", self.weights, flat_weights, traffic.weights_home),
            Part(
                "gradients",
                gradients,
                gradients * (traffic.stage == 3),
                traffic.optimizer_home if traffic.stage >= 2 else None,
            ),
        ]
        if self.node_copy:
            parts.append(Part("node's copy of weights", self.node_copy, 0))
        if (away := layout.offloaded_share) < 1:
            largest = layout.master * self.group * self._is_flat
            parts.append(Part("optimizer state", self.optimizer * (1 - away), largest))
        if away > 0:
            home = traffic.optimizer_home if traffic.stage == 3 else "cpu"
            parts.append(Part("optimizer state", self.optimizer * away, 0, home))
        return parts

    def host(self) -> float:
        """Bytes for each rank."""
        traffic, layout = self._traffic, self._layout
        # Only stage 3 can load a model in pieces.
        loading = traffic.weight * (self.trainable + self._frozen) * (traffic.stage < 3)
        weights = self.weights * (traffic.weights_home == "cpu")
        if not traffic.optimizer_home:
            return max(loading, weights)
        sums = self._pinned(traffic.accumulator * self.partition)
        if traffic.stage < 3:
            master_and_gradient = 2 * self._pinned(self.master)
            new_weights = self._pinned(traffic.weight * self.partition)
            moments = self.optimizer - self.master
            return max(
                loading, master_and_gradient + moments + new_weights + sums * traffic.accumulates
            )
        group = self._pinned(layout.master * self.group)
        if traffic.optimizer_home == "nvme":
            return weights + sums + _NVME_BUFFERS * group
        kept = self.optimizer + group * self.partition / self.group
        return weights + sums + kept * layout.offloaded_share

    def _share(self, size: float, from_stage: int) -> float:
        return size / self._traffic.ranks if self._traffic.stage >= from_stage else size

    def _pinned(self, size: float) -> float:
        """torch rounds pinned memory up to a power of two."""
        return 2 ** math.ceil(math.log2(size)) if self._layout.pinned else size
