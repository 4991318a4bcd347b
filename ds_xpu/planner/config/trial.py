"""Try a config: two steps of a tiny model, and if they fail, a search for the key to change."""

import os
import re
from collections.abc import Iterator

from ds_xpu.commands.findings import Check
from ds_xpu.planner.config import blame, schema
from ds_xpu.planner.config.attempt import INITIALIZE, Failure, attempt
from ds_xpu.planner.config.source import Config, edited, value_at

_SEARCH_SECONDS = 5
_SWITCHES_TRIED = 2
_ZERO = "zero_optimization"
_OFFLOADS = (f"{_ZERO}.offload_optimizer", f"{_ZERO}.offload_param")
# Each of these writes files, contacts a host, or needs a compiled op, more ranks or a real model.
_LEFT_OUT = (
    "tensorboard",
    "wandb",
    "comet",
    "csv_monitor",
    "autotuning",
    "datastates",
    "flops_profiler.output_file",
    "checkpoint.writer",
    "data_efficiency",
    "hybrid_engine",
    "tensor_parallel",
    "expert_parallel",
    "sequence_parallel_size",
    "data_parallel_size",
    "quantization",
    "data_types.keep_in_fp32_modules",
    f"{_ZERO}.zenflow",
    f"{_ZERO}.reflow",
    f"{_ZERO}.zero_hpz_partition_size",
    f"{_ZERO}.zero_quantized_gradients",
)
_NEEDS_A_MUP_MODEL = ("muadam", "muadamw", "musgd")


def try_config(config: Config, accumulates: bool) -> Check:
    """For a config that the parser accepts, with its "auto" values filled in."""
    contained, untried = _contain(config)
    failure = attempt(contained, accumulates)
    if failure is None:
        left = ", ".join([*untried, "your model and data", "a GPU", "more ranks", "saving"])
        summary = f"A tiny model took two steps with it, on the CPU. Left untried: {left}."
        return Check("config.trial", "ok", summary)

    deadline = _seconds_spent() + _SEARCH_SECONDS

    def fails_alike(smaller: Config) -> bool:
        return _seconds_spent() < deadline and attempt(smaller, accumulates) == failure

    needed = blame.needed_settings(contained, fails_alike)
    # As the user wrote them, not as they were made safe to try.
    advice = blame.advice({name: value_at(config, name) for name in needed})
    for name, value in _switches_near(failure, contained):
        if _seconds_spent() < deadline and not attempt(
            edited(contained, {name: value}), accumulates
        ):
            advice += f" Or set {name} to {str(value).lower()}, with which the trial passes."
            break
    check_id = "config.conflict" if failure.during == INITIALIZE else "config.trial"
    return Check(check_id, "fail", f"In a trial, {failure.during} ended in {failure.error}", advice)


def _contain(config: Config) -> tuple[Config, list[str]]:
    """The config as it is safe to try, and the features that this took out of it."""
    left_out = [*_LEFT_OUT]
    if schema.type_of(config, "optimizer").lower() in _NEEDS_A_MUP_MODEL:
        left_out.append("optimizer")
    untried = [name for name in left_out if _is_on(value_at(config, name))]
    changes: Config = dict.fromkeys(left_out)
    # `check_batch` judges these, for the job's number of devices.
    changes |= dict.fromkeys(
        ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"]
    )
    for offload in _OFFLOADS:
        if value_at(config, f"{offload}.device") == "nvme":
            untried.append(f"NVMe for {offload.removeprefix(f'{_ZERO}.')}")
            changes |= {f"{offload}.device": "cpu", f"{offload}.nvme_path": None}
    return edited(config, changes), untried


def _seconds_spent() -> float:
    """By the attempts, on the CPU, so that a busy machine gets the same answer."""
    times = os.times()
    return times.children_user + times.children_system


def _is_on(value: object) -> bool:
    return bool(value.get("enabled", True) if isinstance(value, dict) else value)


def _switches_near(failure: Failure, config: Config) -> Iterator[tuple[str, bool]]:
    """Flips of the unset switches that share most words with the error. Each is only a guess."""
    words = set(re.findall("[a-z]{3,}", failure.error.lower()))
    defaults = schema.switches()
    shared = {
        name: len(words & set(name.removeprefix(f"{_ZERO}.").split("_")))
        for name in defaults
        if value_at(config, name) is None
    }
    for name in sorted(shared, key=lambda name: -shared[name])[:_SWITCHES_TRIED]:
        if shared[name] > 1:
            yield name, not defaults[name]
