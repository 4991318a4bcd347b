"""The bytes that each rank moves in a step: to the other ranks, and to and from the host."""

from typing import NamedTuple

from ds_xpu.ops.quantizer.bucket import GROUP
from ds_xpu.zero.footprint.blocks import Blocks
from ds_xpu.zero.footprint.settings import PassSettings, Settings
from ds_xpu.zero.footprint.state import State
from ds_xpu.zero.footprint.timeline import Timeline

_SCALE = 4 / GROUP  # bytes for each element


class Traffic(NamedTuple):
    sent: float
    # To the host and from it. Arc has one copy engine, so the two directions take turns.
    copied_in_passes: float
    copied_in_step: float


def traffic(timeline: Timeline, settings: Settings) -> Traffic:
    passes = settings.passes
    trained, ranks = sum(timeline.sizes[place] for place in timeline.trainable), passes.ranks
    weights = trained
    if passes.stage == 3:
        blocks = Blocks(timeline, passes)
        weights = blocks.gathered_in_both_passes * passes.micro_batches + blocks.persistent
    state = State(timeline, settings)
    stored = state.bytes_per_frozen if passes.frozen_format else passes.weight
    travelling = stored if passes.frozen_format else _for_a_weight(passes)
    sent = trained * _for_a_gradient(passes) + weights * travelling

    in_passes = weights * stored * (1 - state.weights_on_card / state.weights)
    in_passes += 2 * timeline.offloaded_checkpoints * passes.micro_batches * ranks
    in_step = 0.0
    if passes.optimizer_offload:
        trips = 2 * passes.micro_batches - 1 if passes.stage > 1 else 1
        in_passes += trained * passes.accumulator * trips
        in_step = trained * (2 * (settings.master + settings.moments) + passes.accumulator)
    return Traffic(sent * (ranks - 1) / ranks, in_passes / ranks, in_step / ranks)


def _for_a_gradient(passes: PassSettings) -> float:
    """An all-reduce sends twice as much as a reduce-scatter."""
    size = 1 + _SCALE if passes.quantized_gradients else passes.weight
    scatters = passes.ours or passes.stage == 3
    return size * (1 if scatters else 2) * (passes.micro_batches if passes.stage > 1 else 1)


def _for_a_weight(passes: PassSettings) -> float:
    if passes.quantized_weights:
        return (1 if passes.stage == 3 else 0.5) + _SCALE
    return passes.weight if passes.stage else 0
