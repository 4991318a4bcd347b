"""What Hugging Face's Trainer makes of a config before DeepSpeed sees it."""

import copy
from collections.abc import Iterator

from ds_xpu.commands.findings import Check
from ds_xpu.planner.config.source import Config, auto_keys, edited, value_at

_TYPICAL_HIDDEN_SIZE = 4096
_PRECISIONS = ("fp16.enabled", "bf16.enabled", "bfloat16.enabled")
# Trainer's defaults, for a run of a thousand steps.
_VALUES = {
    "gradient_accumulation_steps": 1,
    "gradient_clipping": 1.0,
    "optimizer.params.lr": 5e-5,
    "optimizer.params.betas": [0.9, 0.999],
    "optimizer.params.eps": 1e-8,
    "optimizer.params.weight_decay": 0.0,
    "scheduler.params.warmup_min_lr": 0,
    "scheduler.params.warmup_max_lr": 5e-5,
    "scheduler.params.warmup_num_steps": 1,
    "scheduler.params.total_num_steps": 1000,
    "train_micro_batch_size_per_gpu": 1,
    "train_batch_size": None,
    "zero_optimization.stage": 3,  # Accelerate's to fill
}


def fill_auto(config: Config, hidden_size: int | None = None) -> Config:
    """An "auto" that Trainer does not know stays, and DeepSpeed makes of it what it will."""
    hidden = hidden_size or _TYPICAL_HIDDEN_SIZE
    values = copy.deepcopy(_VALUES) | {
        "zero_optimization.reduce_bucket_size": hidden * hidden,
        "zero_optimization.stage3_prefetch_bucket_size": int(0.9 * hidden * hidden),
        "zero_optimization.stage3_param_persistence_threshold": 10 * hidden,
    }
    autos = auto_keys(config)
    values |= dict.fromkeys(_PRECISIONS, False)
    if not any(value_at(config, key) for key in _PRECISIONS if key not in autos):
        # bf16 if it is on offer, and else fp16.
        values |= dict.fromkeys([key for key in _PRECISIONS if key in autos][-1:], True)
    return edited(config, {key: values[key] for key in autos if key in values})


def check_for_trainer(config: Config) -> Iterator[Check]:
    if auto_keys(config) and "zero_optimization" not in config:
        summary = (
            'With "auto" in it, the file is for Trainer or Accelerate, '
            "which refuse a config that lacks zero_optimization."
        )
        advice = 'Add "zero_optimization": {"stage": 0}, unless a tool such as the autotuner does.'
        yield Check("config.trainer", "warn", summary, advice)
