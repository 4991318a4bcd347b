"""One forward and backward pass, as the events at which ZeRO would act."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

Event = Literal["fetch", "release", "gradient", "end"]
_FORWARD: tuple[Event, ...] = ("fetch", "release")
_BACKWARD: tuple[Event, ...] = ("fetch", "gradient", "release")
_TENSORS_WITHOUT_A_MODEL = 200


@dataclass(frozen=True)
class Workload:
    """What the script decides, and a DeepSpeed config does not show."""

    seq_len: int
    micro_batch: int = 1
    checkpointing: bool = False
    liger: bool = False
    trl_loss: bool = False
    lora_rank: int | None = None
    dtype: torch.dtype = torch.bfloat16
    has_flash: bool = True
    offloads_checkpoints: bool = False
    mlp_tile_tokens: int | None = None


class Live(NamedTuple):
    """Bytes that autograd holds. A gradient counts here until it is handed to ZeRO."""

    activations: int = 0
    logits: int = 0
    gradients: int = 0


class TimelineEvent(NamedTuple):
    event: Event
    parameters: tuple[int, ...]  # by their place in `Timeline.sizes`
    peak: Live = Live()  # the most since the event before
    now: Live = Live()


@dataclass(frozen=True, eq=False)
class Timeline:
    sizes: list[int]  # each parameter's elements, in the model's order
    trainable: list[int]  # places in `sizes`
    events: list[TimelineEvent]
    largest_allocation: int = 0
    flops: float = 0  # of its matrix products
    # The places in each of ZeRO-3's blocks, given `stage3_max_live_parameters`.
    blocks: Callable[[int], list[list[int]]] | None = None
    packed: int = 0  # the elements that a quantized base holds in `packed_bytes`
    packed_bytes: float = 0
    delicate: int = 0  # the elements of the embeddings and the head, which NF4 leaves at 8 bits
    offloaded_checkpoints: int = 0  # bytes
    launches: int = 0  # of the device's kernels


def without_events(model: torch.nn.Module) -> Timeline:
    """A real model's parameters, which is enough for its state."""
    params = list(model.parameters())
    sizes = [getattr(param, "ds_numel", param.numel()) for param in params]
    return Timeline(sizes, [at for at, param in enumerate(params) if param.requires_grad], [])


def without_a_model(parameters: int) -> Timeline:
    """Equal layers and no activations: all that a count of parameters tells."""
    places = range(_TENSORS_WITHOUT_A_MODEL)
    events = [TimelineEvent(event, (place,)) for place in places for event in _FORWARD]
    events += [TimelineEvent(event, (place,)) for place in reversed(places) for event in _BACKWARD]
    sizes = [(parameters + place) // len(places) for place in places]
    return Timeline(sizes, list(places), [*events, TimelineEvent("end", ())])
