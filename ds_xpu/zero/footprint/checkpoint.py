"""What a running job's checkpoints will take on disk."""

from typing import Any

from ds_xpu.zero.footprint.settings import settings_of
from ds_xpu.zero.footprint.state import State
from ds_xpu.zero.footprint.timeline import without_events


def checkpoint_bytes(engine: Any) -> tuple[float, float]:
    """Of one of Trainer's checkpoints, and of the trained weights alone."""
    settings = settings_of(engine._config, engine.seq_dp_world_size)
    state = State(without_events(engine), settings)
    return state.saved(), state.trainable * settings.passes.weight
