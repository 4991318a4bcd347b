"""One choice for one job: its config, its memory, and its time."""

from dataclasses import replace
from functools import cached_property

from ds_xpu.planner.config.parser import Parsed
from ds_xpu.planner.config.trainer import fill_auto
from ds_xpu.planner.memory.estimate import (
    USABLE_HOST_SHARE,
    USABLE_SHARE,
    Estimate,
    estimate,
    on_the_host,
)
from ds_xpu.planner.memory.trace import Model
from ds_xpu.planner.plan.choices import (
    MLP_TILE_TOKENS,
    Choice,
    Request,
    rounded,
)
from ds_xpu.planner.plan.speed import Speed, speed
from ds_xpu.zero import section
from ds_xpu.zero.footprint.settings import settings_of
from ds_xpu.zero.footprint.state import State
from ds_xpu.zero.footprint.timeline import Timeline, Workload

# A choice must be faster by these shares to be worth each change to the numerics, and each of
# Liger-Kernel, ZeRO-3, an offload, tiles and merged batches, whose own costs the rates do not show.
_PRICE_OF_A_CHANGE, _PRICE_OF_MORE_PARTS = 0.15, 0.05
_GAPS_OF_ACTIVATIONS, _GAPS_OF_A_WEIGHT = 0.25, 1.5


class Option:
    """A choice, for one request."""

    def __init__(self, choice: Choice, request: Request, model: Model) -> None:
        self.choice, self._request = choice, request
        work = Workload(
            request.seq_len,
            request.micro_batch * choice.merged,
            choice.checkpointing,
            choice.liger,
            trl_loss=bool(request.job.data) and not choice.liger,
            lora_rank=choice.lora_rank,
            has_flash=request.device.has_flash,
            offloads_checkpoints=choice.offloaded_checkpoints,
            mlp_tile_tokens=MLP_TILE_TOKENS if choice.tiled_mlp else None,
        )
        self.timeline: Timeline = model.trace(work)
        sizes = self.timeline.sizes
        trainable = sum(sizes[place] for place in self.timeline.trainable)
        self.config = choice.config(request, trainable, model.hidden_size or 0)
        self._read_config()
        streams_a_base = choice.lora_rank and choice.offloads_weights
        if streams_a_base and (room := self._room(estimate(self.timeline, self.settings))) > 0:
            self.config.setdefault(section.NAME, {})["frozen_bytes_on_card"] = rounded(room)
            self._read_config()

    def _read_config(self) -> None:
        """As `config` reads it, so that the two commands cannot disagree."""
        parsed = Parsed(fill_auto(self.config))
        parsed.settle_batch(self._request.gpus)
        self.settings = settings_of(parsed, self._request.gpus)
        self.state = State(self.timeline, self.settings)

    def _room(self, found: Estimate) -> float:
        """What is left of the card. Streamed weights come and go between the activations, so they
        leave wider gaps in torch's allocator than other jobs do."""
        largest = max(self.timeline.sizes) * self.settings.passes.weight
        gaps = max(_GAPS_OF_ACTIVATIONS * found.parts.activations, _GAPS_OF_A_WEIGHT * largest)
        usable = USABLE_SHARE * self._request.device.memory
        return usable - found.peak - gaps * self.choice.offloads_weights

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
        parts += choice.offloaded_checkpoints + choice.tiled_mlp + (choice.merged > 1)
        changes = len(choice.numerics) + choice.nf4_base  # four bits lose far more than eight
        price = _PRICE_OF_A_CHANGE * changes + _PRICE_OF_MORE_PARTS * parts
        return self.speed.seconds * (1 + price)

    @cached_property
    def host(self) -> int:
        job = replace(self._request.job, device=self._request.device)
        peak = self.estimate.peak if self.state_fits else self._request.device.memory
        return on_the_host(self.timeline, self.state, job.gpus_on_a_node) + job.mirrored(peak)

    @property
    def state_fits(self) -> bool:
        """This rules most choices out, and is far quicker to work out than the peak."""
        kept = (p.size for p in self.state.parts() if not p.offloaded_to and p.name != "gradients")
        return sum(kept) <= USABLE_SHARE * self._request.device.memory

    @property
    def fits_host(self) -> bool:
        return self.host <= USABLE_HOST_SHARE * (self._request.job.host_ram or 0)

    @property
    def fits_device(self) -> bool:
        device = self._request.device
        return (
            self.state_fits
            and self._room(self.estimate) >= 0
            and self.estimate.largest_allocation <= (device.allocation_cap or device.memory)
        )

    @cached_property
    def fits(self) -> bool:
        return self.fits_host and self.fits_device
