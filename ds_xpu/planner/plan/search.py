"""Estimate each choice for a job, and find the fastest that fits or the job that would."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ds_xpu.commands.findings import count, gib
from ds_xpu.planner.memory.estimate import (
    USABLE_HOST_SHARE,
)
from ds_xpu.planner.memory.trace import Model
from ds_xpu.planner.memory.tracer import CAN_OFFLOAD_CHECKPOINTS
from ds_xpu.planner.plan.choices import (
    MLP_TILE_TOKENS,
    Request,
    all_choices,
)
from ds_xpu.planner.plan.option import Option

USUAL_LORA_RANK = 16
_CHECKPOINTS_THAT_MATTER = 0.05  # of a card
_BUSY = 0.9  # of the passes' time
_LENGTHS = [1 << power for power in range(7, 20)]
_CARDS_ON_A_NODE = 8
_WHOLE_NODES = (12, 16, 24, *range(32, 4097, 16))


def ranked(request: Request, model: Model) -> list[Option]:
    """The best first, whether it fits or not."""
    found = sorted(options(request, model), key=lambda each: each.cost)
    # Merging may let a choice with plain numerics overtake the best one.
    fitting = [each for each in found if each.fits] if request.may_merge else []
    exact = [each for each in fitting if not each.choice.numerics]
    for option in dict.fromkeys(fitting[:1] + exact[:1]):
        found += _merged(option, request, model)
    return sorted(found, key=lambda each: each.cost)


def leanest(found: list[Option]) -> Option:
    return min(found, key=lambda each: (not each.fits_host, each.estimate.peak, each.host))


def options(request: Request, model: Model, only_frugal: bool = False) -> list[Option]:
    """The plainest first."""
    ways = _ways_to_checkpoint(request, model, request.micro_batch)
    # Liger's loss is not always the leaner: a wide head's gradient can outweigh the logits.
    losses = sorted({False, model.has_liger and (request.job.liger or not request.job.data)})
    if only_frugal and len(ways) > 1:  # the leanest for the host, and for the card
        ways = [ways[1], *ways[2:][-1:]]
    passes = [way | {"liger": on} for way in ways for on in losses]
    choices = all_choices(request, passes)
    if model.stored_bits:  # ZeRO-3 cannot partition another library's codes
        choices = [each for each in choices if each.stage < 3]
    found = (Option(choice, request, model) for choice in choices)
    # Both are the fused step's. The stock one rounds bf16 masters to nearest, and hardly learns.
    return [
        each
        for each in found
        if each.settings.passes.fused or not (each.choice.bf16_masters or each.choice.moments_8bit)
    ]


def _ways_to_checkpoint(request: Request, model: Model, sequences: int) -> list[dict[str, bool]]:
    """Ever leaner ones. Each takes a trace, so those that would gain little are left out."""
    tokens = sequences * request.seq_len
    saved = 2 * tokens * model.layers * (model.hidden_size or 0)
    ways = [dict.fromkeys(["checkpointing", "offloaded_checkpoints", "tiled_mlp"], False)]
    if model.can_checkpoint:
        ways.append(ways[-1] | {"checkpointing": True})
        if CAN_OFFLOAD_CHECKPOINTS and saved > _CHECKPOINTS_THAT_MATTER * request.device.memory:
            ways.append(ways[-1] | {"offloaded_checkpoints": True})
        if tokens > MLP_TILE_TOKENS and model.can_tile:
            ways.append(ways[-1] | {"tiled_mlp": True})
    return ways


def _merged(option: Option, request: Request, model: Model) -> Iterator[Option]:
    """The same layout with ever larger micro batches, for as long as the card would wait."""
    for merged in range(2, min(request.accumulation, _LENGTHS[-1] // request.seq_len) + 1):
        if option.speed.computing > _BUSY * (option.speed.passes + option.speed.wire):
            return
        if request.accumulation % merged or merged < 2 * option.choice.merged:
            continue
        ways = _ways_to_checkpoint(request, model, request.micro_batch * merged)
        changes: list[dict[str, Any]] = [way | {"merged": merged} for way in ways]
        choices = (replace(option.choice, **each) for each in changes)
        no_roomier = (each for each in choices if each.intricacy >= option.choice.intricacy)
        tried = (Option(each, request, model) for each in filter(request.allows, no_roomier))
        if not (fitting := next((each for each in tried if each.fits), None)):
            return
        yield (option := fitting)


def remedies(request: Request, model: Model) -> Iterator[str]:
    """Changes to a request that nothing fits, each of which is enough."""
    if cards := _fewest_cards(request, model):
        yield f"use {cards} cards (--gpus {cards})"
    if length := _longest_length(request, model):
        yield f"shorten sequences to {length} tokens (--seq-len {length})"
    if request.micro_batch > 1 and _fits(replace(request, micro_batch=1), model):
        yield "use --micro-batch 1"
    if hosts := [each.host for each in options(request, model, True) if each.fits_device]:
        yield f"have {gib(min(hosts) / USABLE_HOST_SHARE + 2**27)} of host memory on each node"
    if not request.job.lora_rank:
        lora = replace(request, job=replace(request.job, lora_rank=USUAL_LORA_RANK))
        if _fits(lora, model):
            yield f"train LoRA adapters (--lora-rank {USUAL_LORA_RANK})"
        elif cards := _fewest_cards(lora, model):
            flags = f"--lora-rank {USUAL_LORA_RANK} --gpus {cards}"
            yield f"train LoRA adapters on {count(cards, 'card')} ({flags})"


def _fits(request: Request, model: Model) -> bool:
    return any(each.fits for each in reversed(options(request, model, only_frugal=True)))


def _fewest_cards(request: Request, model: Model) -> int | None:
    def fit(cards: int) -> bool:
        return _fits(replace(request, job=replace(request.job, gpus=cards, nodes=None)), model)

    # One by one at first: offloading can fit a few cards and yet overfill the host of more.
    if few := next(filter(fit, range(request.gpus + 1, _CARDS_ON_A_NODE + 1)), None):
        return few
    many = [cards for cards in _WHOLE_NODES if cards > request.gpus]
    first = bisect_left(many, True, key=fit)
    return many[first] if first < len(many) else None


def _longest_length(request: Request, model: Model) -> int | None:
    def is_too_long(length: int) -> bool:
        return not _fits(replace(request, seq_len=length), model)

    if not any(each.state_fits and each.fits_host for each in options(request, model, True)):
        return None
    lengths = [length for length in _LENGTHS if length < request.seq_len]
    fitting = bisect_left(lengths, True, key=is_too_long)
    return lengths[fitting - 1] if fitting else None
