"""Has DeepSpeed build our subclass of whichever wrapper it chooses for an engine."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from deepspeed.moe.utils import configure_moe_param_groups
from deepspeed.runtime import engine as stock_engine
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.pipe.engine import PipelineEngine

# It derives from ZeRO-3's class, so it must be loaded before that name is swapped.
from deepspeed.runtime.superoffload import superoffload_stage3  # noqa: F401
from deepspeed.runtime.utils import is_optimized_parameter
from deepspeed.runtime.zero import stage3 as stock_stage3

from ds_xpu.optim import AdamW8bit
from ds_xpu.zero import ADAMW_8BIT, choice, earlier_engines, groups, offloads, routes, scope
from ds_xpu.zero.bf16 import Bf16
from ds_xpu.zero.freezing import Freezing
from ds_xpu.zero.offload.stage3 import Stage3Offloaded
from ds_xpu.zero.offload.stage12 import Stage12Offloaded
from ds_xpu.zero.stage0 import Stage0Flat, Stage0PerTensor
from ds_xpu.zero.stage3 import Stage3
from ds_xpu.zero.stage3_blocks import Stage3Blocks
from ds_xpu.zero.stage12 import Stage12
from ds_xpu.zero.stage12_scattered import Stage12Scattered
from ds_xpu.zero.step.rules import OUR_OPTIMIZERS, RULES

# Where the engine looks each class up, its name there, and ours.
WRAPPERS = (
    (stock_engine, "FP16_Optimizer", Stage0Flat),
    (stock_engine, "FP16_UnfusedOptimizer", Stage0PerTensor),
    (stock_engine, "BF16_Optimizer", Bf16),
    (stock_engine, "DeepSpeedZeroOptimizer", Stage12),
    (stock_stage3, "DeepSpeedZeroOptimizer_Stage3", Stage3),
)

# A pipeline compares its wrapper's exact type, and would take ours for another kind.
PipelineEngine.using_bf16_optimizer = property(
    lambda engine: isinstance(engine.optimizer, BF16_Optimizer), lambda engine, _: None
)


@contextmanager
def our_wrappers(engine: Any) -> Iterator[None]:
    built = False

    def build(stock: type, ours: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal built
        swaps.close()  # the constructor may use the stock class by name
        if not _is_ours_to_serve(engine):
            return stock(*args, **kwargs)
        built = True
        given = [p for group in engine.basic_optimizer.param_groups for p in group["params"]]
        earlier_engines.take_over(engine, filter(is_optimized_parameter, given))
        groups.drop_untrained(engine.basic_optimizer)
        if engine.zero_optimization() or ours is Bf16:
            groups.check_order(engine)
        fused = choice.decide(engine, ours)
        wrapper = _variant(engine, ours, fused)(engine, fused, *args, **kwargs)
        wrapper.freezing = Freezing(given, engine.param_names)
        return wrapper

    if scope.every_job:
        routes.check_collectives(engine)
    with ExitStack() as swaps:
        # Reflow makes its own subclass on first use, from the name that would be swapped.
        if getattr(engine._config.zero_config, "reflow", None) is None:
            for module, name, ours in WRAPPERS:
                builder = partial(build, getattr(module, name), ours)
                swaps.enter_context(patch.object(module, name, builder))
        yield
    if not built and _is_ours_to_serve(engine):
        choice.decide(engine, None)
        given = [p for group in engine.basic_optimizer.param_groups for p in group["params"]]
        earlier_engines.take_over(engine, filter(is_optimized_parameter, given))


def _variant(engine: Any, ours: Any, fused: bool) -> Any:
    if ours not in (Stage12, Stage3) or not routes.ours_serve(engine, fused):
        return ours
    if offloads(engine._config.zero_config):
        return Stage3Offloaded if ours is Stage3 else Stage12Offloaded
    if ours is Stage3:
        return Stage3Blocks
    return Stage12Scattered if engine.seq_dp_world_size > 1 else Stage12


def optimizer_for(engine: Any, client_optimizer: Any) -> Any:
    """The script's optimizer, or a maker of the AdamW8bit that its config names."""
    is_fusable = client_optimizer is None or type(client_optimizer) in RULES
    if is_fusable and offloads(engine._config.zero_config) and not choice.why_not_streamed(engine):
        # DeepSpeed refuses any optimizer but its CPU Adam as too slow, which ours are not.
        engine._config.zero_force_ds_cpu_optimizer = False
    if client_optimizer is not None or engine.optimizer_name() != ADAMW_8BIT:
        if isinstance(client_optimizer, AdamW8bit):
            choice.check_8_bits(engine)
        if scope.every_job and isinstance(client_optimizer, torch.optim.Optimizer):
            groups.drop_untrained(client_optimizer, keep_frozen=True)
        return client_optimizer
    choice.check_8_bits(engine)
    given = engine.optimizer_params() or {}
    known = inspect.signature(AdamW8bit).parameters.keys() - {"params"}
    if unknown := given.keys() - known:
        raise ValueError(
            f"AdamW8bit takes no {', '.join(sorted(unknown))} in optimizer.params. "
            f"It takes {', '.join(sorted(known))}."
        )
    # The default of "type": "AdamW", so that changing the type alone changes no setting.
    options: dict[str, Any] = {"weight_decay": 0.0} | given
    regroup = configure_moe_param_groups if engine.has_moe_layers else lambda params: params
    return lambda params: AdamW8bit(regroup(params), **options)


def _is_ours_to_serve(engine: Any) -> bool:
    return scope.every_job or isinstance(engine.basic_optimizer, OUR_OPTIMIZERS)
