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

# It derives from ZeRO-3's class, so it must be loaded before that name is swapped.
from deepspeed.runtime.superoffload import superoffload_stage3  # noqa: F401
from deepspeed.runtime.zero import stage3 as stock_stage3

from ds_xpu.launch.rank import tell
from ds_xpu.optim import AdamW8bit
from ds_xpu.zero import ADAMW_8BIT, SWITCH, offloads, scope, stock_step_asked_for, tiled_mlp
from ds_xpu.zero.changes.earlier_engines import take_over
from ds_xpu.zero.changes.freezing import Freezing
from ds_xpu.zero.frozen.placement import Placement, can_hold_codes, is_served
from ds_xpu.zero.route import Route, route_of_engine, why_stock_offload
from ds_xpu.zero.section import section_of
from ds_xpu.zero.step import choice, groups
from ds_xpu.zero.step.rules import OUR_OPTIMIZERS, RULES
from ds_xpu.zero.wire.agreement import ranks_agree
from ds_xpu.zero.wire.checks import check_collectives
from ds_xpu.zero.wrappers.bf16 import Bf16
from ds_xpu.zero.wrappers.stage0 import Stage0Flat, Stage0PerTensor
from ds_xpu.zero.wrappers.stage3 import Stage3
from ds_xpu.zero.wrappers.stage3_blocks import Stage3Blocks
from ds_xpu.zero.wrappers.stage3_modules import Stage3Modules
from ds_xpu.zero.wrappers.stage3_offloaded import Stage3Offloaded
from ds_xpu.zero.wrappers.stage12 import Stage12
from ds_xpu.zero.wrappers.stage12_bucketed import Stage12Bucketed
from ds_xpu.zero.wrappers.stage12_offloaded import Stage12Offloaded
from ds_xpu.zero.wrappers.stage12_scattered import Stage12Scattered

# Where the engine looks each class up, its name there, and ours.
WRAPPERS = (
    (stock_engine, "FP16_Optimizer", Stage0Flat),
    (stock_engine, "FP16_UnfusedOptimizer", Stage0PerTensor),
    (stock_engine, "BF16_Optimizer", Bf16),
    (stock_engine, "DeepSpeedZeroOptimizer", Stage12),
    (stock_stage3, "DeepSpeedZeroOptimizer_Stage3", Stage3),
)
# With DeepSpeed's collectives, with ours, and with our offload too.
_VARIANTS: dict[Any, Any] = {
    Stage12: (Stage12Bucketed, Stage12Scattered, Stage12Offloaded),
    Stage3: (Stage3Modules, Stage3Blocks, Stage3Offloaded),
}


def prepare_model(engine: Any) -> None:
    """Does what the config asks of the model itself."""
    section = section_of(engine._config)
    if scope.every_job and can_hold_codes(engine._config):
        Placement(engine._config).adopt_deepspeeds_codes(engine.module)
    if scope.every_job and is_served(engine._config):
        Placement(engine._config).finish(engine.module)
    else:
        refuse_nf4(engine, f"the job has hpZ or NVMe, or {SWITCH} is off")
    if section.mlp_tile_tokens:
        tiled_mlp.tile(engine.module, section.mlp_tile_tokens)


def refuse_nf4(engine: Any, reason: str) -> None:
    if section_of(engine._config).frozen_base == "nf4":
        raise ValueError(
            f'Only ds_xpu\'s gathering decodes NF4, and {reason}. Set frozen_base to "int8".'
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
        given = take_over(engine)
        groups.drop_untrained(engine.basic_optimizer)
        if engine.zero_optimization() or ours is Bf16:
            groups.check_order(engine)
        route = _decide(engine, ours)
        kind = _VARIANTS.get(ours, [ours] * 3)[route.has_our_collectives + route.has_our_offload]
        wrapper = kind(engine, route, *args, **kwargs)
        wrapper.freezing = Freezing(given, engine.param_names)
        return wrapper

    if scope.every_job:
        check_collectives(engine)
    with ExitStack() as swaps:
        # Reflow makes its own subclass on first use, from the name that would be swapped.
        if getattr(engine._config.zero_config, "reflow", None) is None:
            for module, name, ours in WRAPPERS:
                builder = partial(build, getattr(module, name), ours)
                swaps.enter_context(patch.object(module, name, builder))
        yield
    if not built and _is_ours_to_serve(engine):
        _decide(engine, None)
        take_over(engine)


def _decide(engine: Any, wrapper: Any) -> Route:
    """Finds the engine's route and logs it, or refuses the job."""
    route, optimizer = route_of_engine(engine, wrapper), engine.basic_optimizer
    if not ranks_agree(route, engine.seq_data_parallel_group):
        reason = (
            route.why_stock_step or route.why_stock_collectives or "nothing stands against them"
        )
        raise ValueError(
            "The ranks would not all take ds_xpu's step and collectives. On this rank, "
            f"{reason}. Give every rank the same config, optimizer and DS_XPU_* variables."
        )
    if not route.has_our_collectives:
        refuse_nf4(engine, str(route.why_stock_collectives))
    if isinstance(optimizer, AdamW8bit):
        choice.check_8_bits(engine, why_stock_offload(engine))
    has_bf16_masters = choice.has_bf16_masters(engine)
    if route.why_stock_step:
        reason = route.why_stock_step
        tell(f"DeepSpeed's stock optimizer step is in use, not the fused one, since {reason}.")
        if has_bf16_masters:
            choice.check_rounding(engine, reason)
    else:
        job = f"{type(optimizer).__name__} at ZeRO-{engine.zero_optimization_stage():d}"
        rounding = ", and rounds the bf16 masters stochastically" * has_bf16_masters
        news = f"the fused optimizer step is in use, since it serves {job}{rounding}."
        tell(news, is_warning=False)
    why = wrapper in _VARIANTS and engine.seq_dp_world_size > 1 and route.why_stock_collectives
    if why and not stock_step_asked_for():
        tell(f"DeepSpeed's own collectives are in use, not ds_xpu's, since {why}.")
    return route


def optimizer_for(engine: Any, client_optimizer: Any) -> Any:
    """The script's optimizer, or a maker of the AdamW8bit that its config names."""
    is_fusable = client_optimizer is None or type(client_optimizer) in RULES
    if is_fusable and offloads(engine._config.zero_config) and not why_stock_offload(engine):
        # DeepSpeed refuses any optimizer but its CPU Adam as too slow, which ours are not.
        engine._config.zero_force_ds_cpu_optimizer = False
    if client_optimizer is not None or engine.optimizer_name() != ADAMW_8BIT:
        if isinstance(client_optimizer, AdamW8bit):
            choice.check_8_bits(engine, why_stock_offload(engine))
        if scope.every_job and isinstance(client_optimizer, torch.optim.Optimizer):
            groups.drop_untrained(client_optimizer, keep_frozen=True)
        return client_optimizer
    choice.check_8_bits(engine, why_stock_offload(engine))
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
