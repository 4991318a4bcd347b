"""A rank's peak: the worst of starting up, the two passes, and the optimizer's step."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import NamedTuple

from ds_xpu.zero.footprint.blocks import BlockGathering, BlockGradients
from ds_xpu.zero.footprint.buckets import NORM_BYTES, Gradients
from ds_xpu.zero.footprint.modules import most_gathered
from ds_xpu.zero.footprint.scatter import ScatteredGradients
from ds_xpu.zero.footprint.settings import PassSettings, Settings
from ds_xpu.zero.footprint.state import Part, State
from ds_xpu.zero.footprint.timeline import Timeline
from ds_xpu.zero.offload.streaming import CHUNK, CHUNKS_ON_THE_DEVICE
from ds_xpu.zero.wire.buckets import bucket_size

# The rest is for the driver, oneCCL and the gaps in torch's allocator, which are not estimated.
USABLE_SHARE = 0.85
USABLE_HOST_SHARE = 0.92  # the rest is for the system
_PROCESS_BYTES = 2 << 30  # of each rank's Python, libraries and data


class Peak(NamedTuple):
    """Bytes of each part at one moment."""

    weights: float = 0
    gradients: float = 0
    state: float = 0
    buckets: float = 0
    activations: float = 0
    logits: float = 0


@dataclass(frozen=True)
class Estimate:
    parts: Peak
    phase: str
    host: Callable[[int], int]  # bytes on a node of so many ranks
    state: list[Part]
    largest_allocation: float

    @property
    def peak(self) -> int:
        return round(sum(self.parts))


def estimate(timeline: Timeline, settings: Settings, device_memory: int | None = None) -> Estimate:
    passes, state = settings.passes, State(timeline, settings)
    weights = state.node_copy + state.weights_on_card
    optimizer = state.optimizer * (1 - settings.offloaded_share)
    in_passes, gradients = _peak_in_passes(timeline, replace(passes, frozen_on_card=0))
    keeps_bucket = passes.stage == 3 and passes.contiguous and not passes.ours
    bucket = passes.bucket * passes.weight * keeps_bucket
    copies = _copies_in_step(timeline, settings, state)
    phases = {
        "the forward and backward pass": in_passes._replace(weights=weights, state=optimizer),
        "the optimizer's step": Peak(weights, gradients + copies, optimizer, bucket),
        "deepspeed.initialize()": _start(settings, state, weights, device_memory),
    }
    phase = max(phases, key=lambda name: sum(phases[name]))
    parts = state.parts()
    flat = [part.largest_tensor for part in parts if not part.offloaded_to]
    largest = max(timeline.largest_allocation, *flat, 0)
    host = partial(on_the_host, timeline, state)
    return Estimate(phases[phase], phase, host, parts, largest)


def on_the_host(timeline: Timeline, state: State, ranks: int) -> int:
    """Bytes on a node of so many ranks."""
    return state.host(ranks) + ranks * (timeline.offloaded_checkpoints + _PROCESS_BYTES)


@lru_cache(maxsize=256)
def _peak_in_passes(timeline: Timeline, passes: PassSettings) -> tuple[Peak, int]:
    """The peak of all but the model state, and the bytes of gradients that the step starts with."""
    gradients: Gradients | ScatteredGradients | BlockGradients
    if passes.ours:
        gradients = (BlockGradients if passes.stage == 3 else ScatteredGradients)(timeline, passes)
    else:
        gradients = Gradients(timeline, passes)
    # One rank that holds every weight as it is has nothing to gather.
    is_elsewhere = passes.ranks > 1 or passes.weight_offload or passes.frozen_format
    gathers = bool(is_elsewhere) and passes.stage == 3
    gathering = BlockGathering(timeline, passes) if gathers and passes.ours else None
    whole = most_gathered(timeline, passes) * passes.weight if gathers and not passes.ours else 0
    worst, most = Peak(), 0
    for event, places, peak, now in timeline.events:
        before = gradients.held, gradients.buckets + whole
        gradients.spike = gradients.held, gradients.buckets
        unpacking = 0
        if event == "fetch":
            gradients.reach(places)
        if event == "gradient":
            gradients.add(places[0])
        elif event == "end":
            gradients.finish()
        elif gathering and event == "fetch":
            unpacking = gathering.fetch(places) * passes.weight
        elif gathering and event == "release":
            gathering.release(places)
        whole = gathering.held * passes.weight if gathering else whole
        during = gradients.spike[0], gradients.spike[1] + whole + unpacking
        for live, (held, buckets) in ((peak, before), (now, during)):
            if sum(live) + held + buckets > most:
                most = sum(live) + held + buckets
                worst = Peak(0, held + live.gradients, 0, buckets, live.activations, live.logits)
    return worst, gradients.for_the_step


def _copies_in_step(timeline: Timeline, settings: Settings, state: State) -> float:
    """The stock step copies gradients to take their norm, and again to flatten and cast them."""
    passes = settings.passes
    if passes.ours and passes.fused:
        return _buffers_in_step(timeline, settings, state)
    if passes.fused or settings.offloaded_share == 1:
        return 0
    group, scratch = state.group, settings.scratch * state.group
    if settings.master_per_tensor:
        return settings.master * group + scratch
    if passes.stage == 0:
        return max(8 * group, 4 * group + scratch) if passes.weight < 4 else scratch
    largest = max(timeline.sizes[place] for place in timeline.trainable)
    piece = largest / passes.ranks if passes.stage == 3 else min(largest, state.partition)
    if passes.sums_in_fp32 and passes.stage < 3:  # already one flat fp32 tensor
        return max(NORM_BYTES * piece if passes.stage == 2 else 0, scratch)
    cast = settings.master * group if settings.master != passes.accumulator else 0
    return max(
        NORM_BYTES * piece, passes.accumulator * group + cast, settings.master * group + scratch
    )


def _buffers_in_step(timeline: Timeline, settings: Settings, state: State) -> float:
    """Ours passes offloaded state through the device in chunks, and gathers weights by bucket."""
    passes, chunks = settings.passes, 0.0
    if passes.optimizer_offload:
        in_flight = min(CHUNK * CHUNKS_ON_THE_DEVICE, state.partition, 3 * state.group)
        staged_weight = passes.weight * bool(
            passes.weight_offload and settings.master > passes.weight
        )
        chunks = in_flight * (
            settings.master + settings.moments + passes.accumulator + staged_weight
        )
    if passes.stage == 3 or passes.ranks == 1:
        return chunks
    largest = max(timeline.sizes[place] for place in timeline.trainable)
    bucket = min(bucket_size(passes.bucket, largest), state.partition)
    new_weights = state.partition * bool(passes.optimizer_offload)
    return new_weights * passes.weight + max(
        chunks, bucket * (1 + 1 / passes.ranks) * passes.weight
    )


def _start(settings: Settings, state: State, weights: float, device_memory: int | None) -> Peak:
    passes = settings.passes
    master = state.master * (1 - settings.offloaded_share)
    # Each wrapper makes a gradient for the master once, and drops it.
    trial_gradient = (
        settings.master * state.group if passes.stage and not passes.optimizer_offload else 0
    )
    moments = [Peak(weights, trial_gradient, master)]
    if passes.stage in (1, 2):
        moments.append(Peak(weights + passes.weight * state.partition, 0, master))
        flattening = weights + passes.weight * state.trainable
        if not device_memory or flattening <= device_memory:  # else it goes through the host
            moments.append(Peak(flattening))
    if passes.stage == 3 and not passes.weight_offload:
        # Likewise from DeepSpeed 0.20.4 on. It recovers if the room runs out, so this fails no job.
        flattening = weights + passes.weight * state.partition
        if not device_memory or flattening <= USABLE_SHARE * device_memory:
            moments.append(Peak(flattening))
    return max(moments, key=sum)
