"""Transformers' `offload` option for activation checkpoints, without its waits."""

import sys
from functools import partial
from typing import Any

from ds_xpu.patches import Patch, came_later

_MODULE = "transformers.modeling_utils"


def _replace() -> None:
    def save_on_cpu(*_args: Any, **_kwargs: Any) -> Any:
        from ds_xpu.zero.offload.activations import saved_on_host

        return saved_on_host()

    vars(sys.modules[_MODULE])["save_on_cpu"] = save_on_cpu


PATCH = Patch(
    name="checkpoint_offload",
    reason="The model waits for each offloaded checkpoint, and may pin twice its size.",
    replaces=(f"{_MODULE}:save_on_cpu",),
    apply=_replace,
    after=_MODULE,
    unneeded=partial(came_later, _MODULE, "save_on_cpu"),
)
