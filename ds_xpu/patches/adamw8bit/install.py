"""Lets a config name AdamW8bit, and refuses at once what its state cannot do."""

import inspect
from functools import wraps
from typing import Any

from deepspeed.runtime.base_optimizer import ZeROOptimizer
from deepspeed.runtime.engine import DeepSpeedEngine

from ds_xpu.optim import AdamW8bit
from ds_xpu.patches.adamw8bit.checkpoints import keep_values_in_checkpoints
from ds_xpu.patches.adamw8bit.fragments import show_values
from ds_xpu.patches.fused_step.shared_weights import is_tensor_parallel, ties_stages


def install() -> None:
    is_supported = DeepSpeedEngine._is_supported_optimizer
    build = DeepSpeedEngine._configure_basic_optimizer
    choose_wrapper = DeepSpeedEngine._do_optimizer_sanity_check
    configure = DeepSpeedEngine._configure_optimizer

    @wraps(is_supported)
    def is_supported_or_ours(engine: Any, name: str) -> bool:
        return is_adamw8bit(name) or is_supported(engine, name)

    @wraps(build)
    def build_ours(engine: Any, parameters: Any) -> Any:
        if not is_adamw8bit(engine.optimizer_name()):
            return build(engine, parameters)
        return AdamW8bit(parameters, **_options(engine.optimizer_params() or {}))

    @wraps(choose_wrapper)
    def check_and_choose(engine: Any, optimizer: Any) -> Any:
        if isinstance(optimizer, AdamW8bit):
            if obstacle := why_refused(engine._config) or _parallel_obstacle(engine):
                raise ValueError(f'AdamW8bit cannot {obstacle}, or use "type": "AdamW".')
            # ZeRO takes bf16 masters without this key to mean that its CPU Adam has the moments.
            bf16 = engine._config.bfloat16_config
            bf16.bf16_optimizer_states = bf16.bf16_master_weights_and_grads
        return choose_wrapper(engine, optimizer)

    @wraps(configure)
    def configure_and_adapt(engine: Any, *args: Any, **kwargs: Any) -> None:
        configure(engine, *args, **kwargs)
        wrapper = engine.optimizer
        if isinstance(engine.basic_optimizer, AdamW8bit) and isinstance(wrapper, ZeROOptimizer):
            keep_values_in_checkpoints(wrapper)
            show_values(wrapper)

    DeepSpeedEngine._is_supported_optimizer = is_supported_or_ours
    DeepSpeedEngine._configure_basic_optimizer = build_ours
    DeepSpeedEngine._do_optimizer_sanity_check = check_and_choose
    DeepSpeedEngine._configure_optimizer = configure_and_adapt


def is_adamw8bit(name: object) -> bool:
    return isinstance(name, str) and name.lower() == "adamw8bit"


def why_refused(config: Any) -> str | None:
    """What AdamW8bit cannot do that a DeepSpeedConfig asks for, and the cure."""
    zero = config.zero_config
    if not zero.stage:
        return None
    if zero.offload_optimizer is not None and zero.offload_optimizer.device != "none":
        return "be offloaded to the CPU or swapped to NVMe. Remove offload_optimizer"
    if zero.elastic_checkpoint:
        return "be saved in elastic checkpoints. Remove elastic_checkpoint and use universal ones"
    return None


def _parallel_obstacle(engine: Any) -> str | None:
    cause = "since its blocks would round each copy of a shared weight differently"
    if ties_stages(engine):
        return f"train layers that are tied across pipeline stages, {cause}. Untie them"
    flat = engine.zero_optimization() or (engine.pipeline_parallelism and engine.bfloat16_enabled())
    if flat and is_tensor_parallel(engine):
        return f"serve tensor parallelism on flat partitions, {cause}. Use ZeRO alone"
    return None


def _options(params: dict[str, Any]) -> dict[str, Any]:
    known = inspect.signature(AdamW8bit).parameters.keys() - {"params"}
    if unknown := params.keys() - known:
        raise ValueError(
            f"AdamW8bit takes no {', '.join(sorted(unknown))} in optimizer.params. "
            f"It takes {', '.join(sorted(known))}."
        )
    # The default of "type": "AdamW", so that changing the type alone changes no setting.
    return {"weight_decay": 0.0} | params
