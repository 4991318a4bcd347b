"""Find the settings behind a failure by taking the others away."""

import json
from collections.abc import Callable

from ds_xpu.planner.config.source import Config, edited, settings_of, value_at

# These say what kind of job it is. A failure may need them, but they are rarely the mistake.
_KIND_OF_JOB = (
    "scheduler.type",
    "optimizer.type",
    "zero_optimization.stage",
    "zero_optimization.offload_optimizer.device",
    "fp16.enabled",
    "bf16.enabled",
    "bfloat16.enabled",
)
_LONGEST_VALUE = 60
_MOST_NAMED = 6


def needed_settings(config: Config, still_fails: Callable[[Config], bool]) -> Config:
    """By dotted name, those without which the failure goes away or changes."""
    names = list(config)
    while names:
        name = names.pop(0)
        if still_fails(smaller := edited(config, {name: None})):
            config = smaller
        elif isinstance(section := value_at(config, name), dict):
            names += [f"{name}.{key}" for key in section]
    return {name: value for name, value in settings_of(config).items() if value != {}}


def advice(needed: Config) -> str:
    if not 0 < len(needed) <= _MOST_NAMED:
        return "Change the setting that the error names, and check again."
    suspects = [name for name in needed if name not in _KIND_OF_JOB]
    suspects = suspects or [next(name for name in _KIND_OF_JOB if name in needed)]
    shown = {name: f"{name} ({json.dumps(needed[name])[:_LONGEST_VALUE]})" for name in needed}
    others = [shown[name] for name in needed if name not in suspects]
    context = f", which fails with {' and '.join(others)}" if others else ""
    return f"Change {' or '.join(shown[name] for name in suspects)}{context}."
