"""ds_xpu's ZeRO: subclasses of DeepSpeed's optimizer wrappers. docs/step.md follows a step.

The words used here:

- A wrapper is what DeepSpeed puts around the script's optimizer, and calls `engine.optimizer`.
- The weights are what the model computes with. A master is the copy that the optimizer updates.
- A partition is the part of a flattened parameter group that one rank updates.
- The stock step is DeepSpeed's own, and the fused step is ours.
- A block is a set of weights that ZeRO-3 gathers together, and a bucket is one collective's worth.
"""

from types import SimpleNamespace
from typing import Any

from ds_xpu import settings

SWITCH = "DS_XPU_FUSED_STEP"
ADAMW_8BIT = "adamw8bit"  # DeepSpeed lowers the case of the names that it knows

# The seam sets this on ds_xpu's accelerator. On another, only ds_xpu's optimizers are served.
scope = SimpleNamespace(every_job=False)


def stock_step_asked_for() -> bool:
    return not settings.flag(SWITCH, default=True)


def offloads_to(section: Any) -> str | None:
    """Where an offload_param or offload_optimizer section sends things, if anywhere."""
    return next((place for place in ("cpu", "nvme") if section and section.device == place), None)


def offloads(zero_config: Any) -> dict[str, str]:
    """The keys that offload at this stage, and where to."""
    lowest_stage = {"offload_optimizer": 1, "offload_param": 3}
    keys = (key for key, stage in lowest_stage.items() if zero_config.stage >= stage)
    places = {key: offloads_to(getattr(zero_config, key)) for key in keys}
    return {key: place for key, place in places.items() if place}
