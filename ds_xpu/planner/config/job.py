"""What the user says of the job that a config or a plan is for, and what this machine adds."""

import math
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from ds_xpu.commands.arguments import whole_number
from ds_xpu.commands.children import Probe, run_probe
from ds_xpu.commands.findings import GIB, UsageError
from ds_xpu.hardware import cards, measured, ram
from ds_xpu.planner import probes

_MOST_DEVICES_ON_A_NODE = 16  # eight Max 1550 cards
_MOST_GIB = 1e6
_WITH_FLASH_ATTENTION = (cards.MAX, cards.BATTLEMAGE)


class Device(NamedTuple):
    name: str
    memory: int
    allocation_cap: int | None = None
    has_flash: bool = True
    rates: cards.Rates = cards.published_rates(None)

    @classmethod
    def of(cls, model: cards.Model, memory: int | None = None) -> "Device":
        name = model.name.removeprefix("Data Center GPU ") + (" tile" if model.tiles > 1 else "")
        has_flash = model.family in _WITH_FLASH_ATTENTION
        cap, rates = model.family.allocation_cap, cards.published_rates(model)
        return cls(name, memory or model.memory or 0, cap, has_flash, rates)

    @classmethod
    def here(cls, name: str, id: int, memory: int) -> "Device":
        """A card of this machine, with the rates that the self-test measured."""
        model = cards.by_id(id)
        card = cls.of(model, memory) if model else cls.unknown(name, memory)
        return card._replace(rates=card.rates._replace(**measured.load()))

    @classmethod
    def unknown(cls, name: str, memory: int) -> "Device":
        """A card that is not listed gets the tightest limits, which are Arc A-series'."""
        return cls(name, memory, cards.ALCHEMIST.allocation_cap, has_flash=False)


@dataclass(frozen=True)
class Job:
    params: int | None = None
    gpus: int | None = None
    nodes: int | None = None
    device: Device | None = None
    host_ram: int | None = None  # bytes on each node
    model: str | None = None
    seq_len: int | None = None
    lora_rank: int | None = None
    checkpointing: bool = False
    liger: bool = False
    data: str | None = None  # if given, the script is TRL's

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Job":
        job = cls(**values)
        if not job.device:
            return job
        card = Device(*job.device)
        return replace(job, device=card._replace(rates=cards.Rates(*card.rates)))

    @property
    def may_be_on_one_node(self) -> bool:
        return self.nodes == 1 if self.nodes else (self.gpus or 1) <= _MOST_DEVICES_ON_A_NODE

    @property
    def gpus_on_a_node(self) -> int:
        gpus = self.gpus or 1
        return math.ceil(gpus / (self.nodes or math.ceil(gpus / _MOST_DEVICES_ON_A_NODE)))

    def mirrored(self, peak: int) -> int:
        """The bytes of a node's RAM that the driver takes for cards that each hold `peak`."""
        cards_here = self.gpus_on_a_node * (self.gpus_on_a_node > 1)
        return round(self.device.rates.mirrored * peak * cards_here) if self.device else 0


def add_job_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--device",
        type=device,
        help="the GPU to fit into: b580, a770:8 for its 8 GiB edition, or GiB",
    )
    add("--gpus", type=whole_number, help="devices in the whole job; a tile is a device")
    add("--nodes", type=whole_number, help="nodes in the job")
    add("--host-ram", type=_gibibytes, metavar="GIB", help="each node's memory")
    add("--seq-len", type=whole_number, help="tokens in a sequence (default 2048)")
    add("--lora-rank", type=whole_number, help="train only LoRA adapters, on every linear layer")


def job_of(arguments: Namespace) -> Job:
    names = {each.name for each in fields(Job)}
    job = Job(**{name: value for name, value in vars(arguments).items() if name in names})
    if job.gpus and job.nodes and job.gpus % job.nodes:
        raise UsageError(
            f"--gpus counts the whole job, and {job.nodes} nodes cannot share {job.gpus}"
        )
    return job


def on_this_machine(job: Job, timeout: float) -> tuple[Job, int]:
    """The job with this machine's memory where it gave none, and how many GPUs that found."""
    job = replace(job, host_ram=job.host_ram or ram.total())
    found = (
        []
        if job.device
        else run_probe(Probe("memory", package=probes.__name__), timeout).facts.get("devices", [])
    )
    if not found:
        return job, 0
    smallest = min(found, key=lambda each: each["memory"])
    return replace(job, device=Device.here(**smallest)), len(found)


def device(text: str) -> Device:
    if re.match(r"\s*[\d.]", text):
        return Device.unknown("GPU", _gibibytes(text))
    name, has_size, size = text.partition(":")
    try:
        memory = int(_gibibytes(size) * cards.REPORTED_SHARE) if has_size else None
        return Device.of(cards.by_name(name), memory)
    except ValueError as error:
        raise ArgumentTypeError(f"invalid choice: {error} Or give its memory in GiB.") from None


def _gibibytes(text: str) -> int:
    try:
        size = float(re.sub(r"g(i?b)?$", "", text.strip().lower()))
    except ValueError:
        size = 0
    if not 1 / GIB <= size <= _MOST_GIB:
        raise ArgumentTypeError(f"{text!r} is not a number of GiB, up to a million")
    return int(size * GIB)
