"""The hybrid engine on a model's own `generate`, where injected layers would fail."""

import logging
from collections.abc import Callable
from functools import wraps
from typing import Any

from deepspeed import comm
from deepspeed.runtime.hybrid_engine import DeepSpeedHybridEngine

from ds_xpu.patches.injection.families import is_from_transformers

logger = logging.getLogger("ds_xpu")

_GENERATING = -1  # in place of a module's id, among a parameter's users


def install() -> None:
    stock = DeepSpeedHybridEngine.populate_all_inference_policies

    @wraps(stock)
    def populate(engine: Any) -> None:
        stock(engine)
        if layer := _layer_that_would_fail(engine):
            engine.inference_policies = {}
            if comm.get_rank() == 0:
                logger.warning(
                    f"ds_xpu: DeepSpeed's injected layer does not fit this {layer}, so the hybrid "
                    "engine uses the model's own generate()."
                )
        if not engine.inference_policies:
            engine._generate = _own_generate(engine)
            # With it, DeepSpeed would pool the ranks' prompts for layers that are not there.
            if engine._config.hybrid_engine.inference_tp_size > 1:
                engine.gather_all_layers = False

    DeepSpeedHybridEngine.populate_all_inference_policies = populate


def _layer_that_would_fail(engine: Any) -> str | None:
    for layer in engine.module.modules():
        make, *_ = engine.inference_policies.get(type(layer), [None])
        if make == engine.new_inference_container and is_from_transformers(layer):
            return type(layer).__name__
    return None


def _own_generate(engine: Any) -> Callable[..., Any]:
    def generate(*args: Any, **kwargs: Any) -> Any:
        if not engine.Z3_enabled:
            return engine.module.generate(*args, **kwargs)
        # ZeRO-3's ranks must all run as many forward passes, whichever finishes first.
        if comm.get_world_size() > 1:
            kwargs.setdefault("synced_gpus", True)
        # For "pin_parameters" DeepSpeed has gathered them all, but the modules' hooks would
        # release each after its first use, and gather it again for every token.
        pinned = engine.all_layers_params if engine.gather_all_layers else []
        for param in pinned:
            param.ds_active_sub_modules.add(_GENERATING)
        try:
            return engine.module.generate(*args, **kwargs)
        finally:
            for param in pinned:
                param.ds_active_sub_modules.discard(_GENERATING)

    return generate
