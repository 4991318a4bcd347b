"""The keys that the installed DeepSpeed knows, learned from its own code."""

import inspect
from collections.abc import Callable, KeysView
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any, get_args

import torch
from deepspeed.comm.config import CommsLoggerConfig
from deepspeed.compile.config import CompileConfig
from deepspeed.monitor.config import CometConfig, CSVConfig, TensorBoardConfig, WandbConfig
from deepspeed.ops.adagrad import DeepSpeedCPUAdagrad
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.ops.lamb import FusedLamb
from deepspeed.ops.lion import DeepSpeedCPULion, FusedLion
from deepspeed.runtime import lr_schedules
from deepspeed.runtime.config import (
    DEEPSPEED_OPTIMIZERS,
    DeepSpeedConfig,
    DeepSpeedConfigError,
    HybridEngineConfig,
)
from deepspeed.runtime.precision_config import DeepSpeedBF16Config, DeepSpeedFP16Config
from deepspeed.runtime.quantization.config import DeepSpeedQuantizationConfig
from deepspeed.runtime.tensor_parallel.config import TPTrainingConfig
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
from pydantic import BaseModel

from ds_xpu.optim import AdamW8bit
from ds_xpu.planner.config.source import Config
from ds_xpu.zero import section

# DeepSpeed refuses a key that one of these lacks. Anywhere else it ignores the key.
MODELS = {
    "zero_optimization": DeepSpeedZeroConfig,
    "fp16": DeepSpeedFP16Config,
    "bf16": DeepSpeedBF16Config,
    "bfloat16": DeepSpeedBF16Config,
    "tensorboard": TensorBoardConfig,
    "wandb": WandbConfig,
    "csv_monitor": CSVConfig,
    "comet": CometConfig,
    "comms_logger": CommsLoggerConfig,
    "compile": CompileConfig,
    "hybrid_engine": HybridEngineConfig,
    "tensor_parallel": TPTrainingConfig,
    "quantization": DeepSpeedQuantizationConfig,
}
_READ_KEY_BY_KEY = (
    "activation_checkpointing",
    "aio",
    "checkpoint",
    "data_types",
    "flops_profiler",
    "torch_autocast",
)
UNCHECKED_SECTIONS = ("autotuning", "data_efficiency", "expert_parallel", "pipeline", "timers")
# Read by deepspeed.initialize, not by the parser.
_MESH_KEYS = ("data_parallel_size", "sequence_parallel_size")
_ADAM_SWITCHES = ("torch_adam", "adam_w_mode", "fp32_optimizer_states")
_OPTIMIZERS = {
    "adam": (FusedAdam, DeepSpeedCPUAdam),
    "adamw": (FusedAdam, DeepSpeedCPUAdam),
    "adamw8bit": (AdamW8bit,),
    "adagrad": (torch.optim.Adagrad, DeepSpeedCPUAdagrad),
    "lamb": (FusedLamb,),
    "lion": (FusedLion, DeepSpeedCPULion),
}


@dataclass
class Section:
    """Keys, each with its own Section if its value has keys that can be checked."""

    keys: dict[str, "Section | None"] = field(default_factory=dict)
    refuses_others: bool = False
    converts_text: bool = False


class _Watched(dict[str, Any]):
    """Notes the keys that are looked up in it. Much of the parser has no other schema."""

    def __init__(self, **values: Any) -> None:
        super().__init__(values)
        self.asked: dict[str, Any] = {}  # with the default, if one was given

    def __contains__(self, key: object) -> bool:
        self.asked.setdefault(str(key))
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.asked[key] = default
        return super().get(key, default)

    def keys(self) -> Any:
        return KeysView(self)


@cache
def _watched_config() -> _Watched:
    config = _Watched(train_batch_size=1, **{name: _Watched() for name in _READ_KEY_BY_KEY})
    DeepSpeedConfig(config)
    return config


def number_keys() -> list[str]:
    """The top-level keys whose default is a number or a switch."""
    return [key for key, value in _watched_config().asked.items() if isinstance(value, int | float)]


def schema_for(config: Config) -> Section:
    top = _watched_config()
    schema = Section(dict.fromkeys([*top.asked, *_MESH_KEYS]))
    schema.keys |= {name: Section(dict.fromkeys(top[name].asked)) for name in _READ_KEY_BY_KEY}
    schema.keys |= {name: _model_section(model) for name, model in MODELS.items()}
    schema.keys[section.NAME] = _model_section(section.Section)
    schema.keys["optimizer"] = Section(
        {"type": None, "legacy_fusion": None, "params": _optimizer_parameters(config)}
    )
    scheduler = schedulers().get(type_of(config, "scheduler"))
    schema.keys["scheduler"] = Section(
        {"type": None, "params": _parameters(scheduler) if scheduler else None}
    )
    return schema


def switches() -> dict[str, bool]:
    """The settings of the engine and of ZeRO that are on or off, with their defaults."""
    zero = {
        f"zero_optimization.{each.alias or name}": each.default
        for name, each in DeepSpeedZeroConfig.model_fields.items()
    }
    defaults = _watched_config().asked | zero
    return {name: value for name, value in defaults.items() if isinstance(value, bool)}


def required_parameters(constructor: Callable[..., Any]) -> list[str]:
    _, *parameters = inspect.signature(constructor).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]


def removal_notice(section: str, key: str) -> str | None:
    """DeepSpeed's own words, if it refuses the key whatever its value, as for a removed feature."""
    return _refusal(section, key, {}) and _refusal(section, key, None)


def _refusal(section: str, key: str, value: Any) -> str | None:
    try:
        with suppress(ValueError, TypeError, AssertionError, AttributeError):
            DeepSpeedConfig({section: {key: value}} if section else {key: value})
    except DeepSpeedConfigError as error:
        return str(error)
    return None


def type_of(config: Config, section: str) -> str:
    settings = config.get(section)
    return str(settings.get("type", "")) if isinstance(settings, dict) else ""


def optimizer_names() -> list[str]:
    return [*DEEPSPEED_OPTIMIZERS, "adamw8bit", *_classes(torch.optim)]


def schedulers() -> dict[str, type]:
    own = {name: getattr(lr_schedules, name) for name in lr_schedules.VALID_LR_SCHEDULES}
    return _classes(torch.optim.lr_scheduler) | own


def _classes(module: Any) -> dict[str, type]:
    return {name: value for name, value in vars(module).items() if isinstance(value, type)}


def _model_section(model: type[BaseModel]) -> Section:
    section = Section(refuses_others=True, converts_text=True)
    # A validator that runs first may take other keys than the model's, so the parser judges those.
    validators = [each.info for each in model.__pydantic_decorators__.field_validators.values()]
    rewritten = {name for each in validators if each.mode == "before" for name in each.fields}
    for name, model_field in model.model_fields.items():
        types = (model_field.annotation, *get_args(model_field.annotation))
        inner: Any = next((t for t in types if hasattr(t, "model_fields")), None)
        for key in (model_field.alias or name, name):
            section.keys[key] = _model_section(inner) if inner and name not in rewritten else None
    return section


def _optimizer_parameters(config: Config) -> Section | None:
    name = type_of(config, "optimizer")
    if name.lower() in _OPTIMIZERS:
        section = _parameters(*_OPTIMIZERS[name.lower()])
        section.keys.pop("max_grad_norm", None)  # Lamb takes it, but the engine refuses it
        if name.lower() in ("adam", "adamw"):
            given = config["optimizer"].get("params")
            if isinstance(given, dict) and given.get("torch_adam"):
                section = _parameters(torch.optim.AdamW)
            section.keys |= dict.fromkeys(_ADAM_SWITCHES)
        return section
    if name.lower() not in DEEPSPEED_OPTIMIZERS and name in _classes(torch.optim):
        return _parameters(getattr(torch.optim, name))
    return None


def _parameters(*constructors: Callable[..., Any]) -> Section:
    """What they take after the first argument, which DeepSpeed supplies."""
    names = (name for each in constructors for name in list(inspect.signature(each).parameters)[1:])
    return Section(dict.fromkeys(names), refuses_others=True)
