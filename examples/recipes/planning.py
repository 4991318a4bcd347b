"""Asks the planner of `ds_xpu_report plan` how to run a job on this machine."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from deepspeed.accelerator import get_accelerator
from sources import BadInput

from ds_xpu.commands.findings import UsageError, gib
from ds_xpu.hardware import ram
from ds_xpu.planner.config.job import Device, Job
from ds_xpu.planner.memory.trace import Model
from ds_xpu.planner.plan.choices import Choice, Request
from ds_xpu.planner.plan.search import leanest, ranked

AUTO_BATCH = dict.fromkeys(
    ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"], "auto"
)


class Recipe(NamedTuple):
    learning_rate: float
    allows: Callable[[Choice], bool]
    leanest_config: str  # for a model that cannot be estimated
    lora_rank: int | None = None
    liger: bool = False
    adapt: Callable[[dict[str, Any]], dict[str, Any]] = lambda config: config  # one not planned


@dataclass
class Setup:
    """What a resumed job must have as it was."""

    config: dict[str, Any]
    reason: str
    merged: int = 1  # micro batches that run as one
    offloads_checkpoints: bool = False
    may_pack: bool = True


class Batch(NamedTuple):
    tokens: int  # in the longest sequence
    sequences: int
    accumulation: int
    may_merge: bool
    checkpointing: bool


def read_config(source: str | Path) -> dict[str, Any]:
    """From a file, or from its text, which Trainer takes too."""
    try:
        is_text = str(source).lstrip().startswith("{")
        return json.loads(str(source) if is_text else Path(source).read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise BadInput(f"cannot read the config {source}: {error}") from None


def this_card() -> Device:
    accelerator, index = get_accelerator(), int(os.environ.get("LOCAL_RANK", "0"))
    if accelerator.device_name() != "xpu":
        return Device(accelerator.device_name(), accelerator.total_memory(index))
    card = torch.xpu.get_device_properties(index)
    return Device.here(card.name, card.device_id, card.total_memory)


def plan(recipe: Recipe, name: str, batch: Batch, trains_embeddings: bool) -> Setup:
    card, ranks = this_card(), torch.distributed.get_world_size()
    on_this_node = min(int(os.environ.get("LOCAL_SIZE") or get_accelerator().device_count()), ranks)
    job = Job(
        gpus=ranks,
        nodes=-(-ranks // on_this_node),
        host_ram=ram.total(),
        lora_rank=recipe.lora_rank,
        liger=recipe.liger,
        data="the recipe's",
    )

    def allows(choice: Choice) -> bool:
        is_as_asked = (choice.checkpointing, choice.liger) == (batch.checkpointing, recipe.liger)
        return (
            choice.stage >= 2 and is_as_asked and bool(model.stored_bits or recipe.allows(choice))
        )

    try:
        model = Model(name, trains_embeddings)
        if not (found := ranked(Request(job, card, *batch[:3], batch.may_merge, allows), model)):
            raise UsageError("the planner has no choice for these options")
    except UsageError as error:
        config = recipe.adapt(read_config(Path(__file__).with_name(recipe.leanest_config)))
        cause = str(error).partition(". ")[0]
        return Setup(config, f"{recipe.leanest_config}, the leanest config, since {cause}.")

    best = next((each for each in found if each.fits), None)
    why = (
        "It is the best choice that fits" if best else "Nothing fits for sure, and this is leanest"
    )
    best = best or leanest(found)
    reason = (
        f"{best.choice}.\n{why}: about {gib(best.estimate.peak)} of the device's "
        f"{gib(card.memory)}, and {gib(best.host)} of {gib(job.host_ram or 0)} of RAM."
    )
    return Setup(
        best.config | AUTO_BATCH, reason, best.choice.merged, best.choice.offloaded_checkpoints
    )
