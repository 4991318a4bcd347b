"""Adds the XPU accelerator and strategies to Lightning's registries."""

from functools import cache
from importlib import import_module

from ds_xpu.integrations.lightning.accelerator import XPUAccelerator
from ds_xpu.integrations.lightning.packages import registry, subclass
from ds_xpu.integrations.lightning.strategies import for_xpu, has_xpu_subclass


@cache
def register(package: str) -> None:
    accelerator = subclass(XPUAccelerator, import_module(f"{package}.accelerators").Accelerator)
    registry(package, "accelerator").register("xpu", accelerator, "Intel GPUs", override=True)

    strategies = registry(package, "strategy")
    for name, entry in list(strategies.items()):
        if has_xpu_subclass(entry["strategy"]):
            strategy, options = for_xpu(entry["strategy"]), entry["init_params"]
            strategies.register(name, strategy, entry["description"], override=True, **options)
