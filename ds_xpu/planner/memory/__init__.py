"""A job's peak memory: a trace of the real model, replayed under ZeRO's ways of holding things."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from ds_xpu.commands.findings import UsageError

if TYPE_CHECKING:
    from ds_xpu.planner.memory.trace import Model


def open_model(source: str) -> "Model":
    if not find_spec("transformers"):
        raise UsageError("reading a model needs Transformers: pip install transformers")
    from ds_xpu.planner.memory.trace import Model

    return Model(source)
