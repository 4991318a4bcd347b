"""The time of a whole step, from its arithmetic, its traffic and the machine's rates."""

from typing import NamedTuple

from ds_xpu.hardware.cards import Rates
from ds_xpu.zero.footprint.settings import Settings
from ds_xpu.zero.footprint.timeline import Timeline
from ds_xpu.zero.footprint.traffic import traffic

MATMUL_SHARE = 0.75  # of the passes' time; the rest goes to norms, activations and the loss
_SECONDS_FOR_A_LAUNCH = 30e-6  # the host's, which bounds small models and short batches


class Speed(NamedTuple):
    """Seconds of each part of a step, and the bytes that each rank sends in it."""

    passes: float
    wire: float
    update: float
    bytes_sent: float
    computing: float  # how much of `passes` the card works

    @property
    def seconds(self) -> float:
        """On Intel's cards, collectives are not known to overlap with the model's kernels."""
        return self.passes + self.wire + self.update


def speed(timeline: Timeline, settings: Settings, rates: Rates) -> Speed:
    passes, moved = settings.passes, traffic(timeline, settings)
    computing = timeline.flops * passes.micro_batches / (rates.matmul * 1e12 * MATMUL_SHARE)
    launching = timeline.launches * passes.micro_batches * _SECONDS_FOR_A_LAUNCH
    trained = sum(timeline.sizes[place] for place in timeline.trainable)
    updated = trained / passes.ranks if passes.stage else trained
    touched = 2 * (settings.master + settings.moments + passes.accumulator) + passes.weight
    return Speed(
        passes=max(computing, launching, moved.copied_in_passes / (rates.host * 1e9)),
        wire=moved.sent / (rates.link * 1e9),
        update=max(updated * touched / rates.memory, moved.copied_in_step / rates.host) / 1e9,
        bytes_sent=moved.sent,
        computing=computing,
    )
