"""Estimate each choice for a job, and find the fastest that fits or the job that would."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from ds_xpu.commands.findings import count, gib
from ds_xpu.planner.config.parser import Parsed
from ds_xpu.planner.config.trainer import fill_auto
from ds_xpu.planner.memory.estimate import USABLE_SHARE, Estimate, estimate
from ds_xpu.planner.memory.model import NF4_BITS
from ds_xpu.planner.memory.trace import Model
from ds_xpu.planner.plan.choices import Choice, Request, all_choices
from ds_xpu.planner.plan.speed import Speed, speed
from ds_xpu.zero.footprint.settings import settings_of
from ds_xpu.zero.footprint.state import State
from ds_xpu.zero.footprint.timeline import Timeline, Workload

USUAL_LORA_RANK = 16
# A choice must be faster by these shares to be worth each change to the numerics, and each of
# Liger-Kernel, ZeRO-3 and offload, whose own costs the rates do not show.
_PRICE_OF_A_CHANGE, _PRICE_OF_MORE_PARTS = 0.15, 0.05
_LENGTHS = [1 << power for power in range(7, 20)]
_CARDS_ON_A_NODE = 8
_WHOLE_NODES = (12, 16, 24, *range(32, 4097, 16))


class Option:
    """A choice, for one request."""

    def __init__(self, choice: Choice, request: Request, model: Model) -> None:
        self.choice, self._request = choice, request
        work = Workload(
            request.seq_len,
            request.micro_batch,
            choice.checkpointing,
            # TRL always computes its loss in chunks, and holds about what Liger's does.
            choice.liger or bool(request.job.data and model.has_liger),
            choice.lora_rank,
            base_bits=NF4_BITS if choice.nf4_base else None,
            has_flash=request.device.has_flash,
        )
        self.timeline: Timeline = model.trace(work)
        sizes = self.timeline.sizes
        trainable = sum(sizes[place] for place in self.timeline.trainable)
        self.config = choice.config(request, trainable, model.hidden_size or 0)
        # Read back as `config` reads it, so that the two commands cannot disagree.
        parsed = Parsed(fill_auto(self.config))
        parsed.settle_batch(request.gpus)
        self.settings = settings_of(parsed, request.gpus)
        self._state = State(self.timeline, self.settings)

    @cached_property
    def estimate(self) -> Estimate:
        return estimate(self.timeline, self.settings, self._request.device.memory)

    @cached_property
    def speed(self) -> Speed:
        return speed(self.timeline, self.settings, self._request.device.rates)

    @property
    def tokens_per_second(self) -> float:
        request = self._request
        tokens = request.gpus * request.micro_batch * request.accumulation * request.seq_len
        return tokens / self.speed.seconds

    @property
    def cost(self) -> float:
        choice = self.choice
        parts = choice.liger + (choice.stage == 3) + bool(choice.offload)
        price = _PRICE_OF_A_CHANGE * len(choice.numerics) + _PRICE_OF_MORE_PARTS * parts
        return self.speed.seconds * (1 + price)

    @cached_property
    def host(self) -> int:
        job = replace(self._request.job, device=self._request.device)
        peak = self.estimate.peak if self.state_fits else self._request.device.memory
        return self._state.host(job.gpus_on_a_node) + job.mirrored(peak)

    @property
    def state_fits(self) -> bool:
        """This rules most choices out, and is far quicker to work out than the peak."""
        kept = (p.size for p in self._state.parts() if not p.offloaded_to and p.name != "gradients")
        return sum(kept) <= USABLE_SHARE * self._request.device.memory

    @property
    def fits_host(self) -> bool:
        return self.host <= USABLE_SHARE * (self._request.job.host_ram or 0)

    @property
    def fits_device(self) -> bool:
        device = self._request.device
        return (
            self.state_fits
            and self.estimate.peak <= USABLE_SHARE * device.memory
            and self.estimate.largest_allocation <= (device.allocation_cap or device.memory)
        )

    @cached_property
    def fits(self) -> bool:
        return self.fits_host and self.fits_device


def options(request: Request, model: Model, only_frugal: bool = False) -> list[Option]:
    """The plainest first."""
    checkpointing = [model.can_checkpoint] if only_frugal else sorted({False, model.can_checkpoint})
    # Not always the leaner: its gradient for a wide head can outweigh the logits that it saves.
    liger = sorted({False, model.has_liger})
    choices = all_choices(request.gpus, request.job.lora_rank, checkpointing, liger)
    if request.job.data:  # TRL has its own loss, and freezes the base too late to quantize it
        choices = [each for each in choices if not (each.int8_base or each.liger)]
    if model.stored_bits:  # ZeRO-3 cannot partition another library's codes
        choices = [each for each in choices if each.stage < 3 and not each.nf4_base]
    found = (Option(choice, request, model) for choice in choices)
    # Both are the fused step's. The stock one rounds bf16 masters to nearest, and hardly learns.
    return [
        each
        for each in found
        if each.settings.passes.fused or not (each.choice.bf16_masters or each.choice.moments_8bit)
    ]


def remedies(request: Request, model: Model) -> Iterator[str]:
    """Changes to a request that nothing fits, each of which is enough."""
    if cards := _fewest_cards(request, model):
        yield f"use {cards} cards (--gpus {cards})"
    if length := _longest_length(request, model):
        yield f"shorten sequences to {length} tokens (--seq-len {length})"
    if request.micro_batch > 1 and _fits(replace(request, micro_batch=1), model):
        yield "use --micro-batch 1"
    if hosts := [each.host for each in options(request, model, True) if each.fits_device]:
        yield f"have {gib(min(hosts) / USABLE_SHARE + 2**27)} of host memory on each node"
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
