"""Import this module to make `accelerator="xpu"` work in Lightning's Trainer and Fabric."""

from importlib import import_module
from importlib.util import find_spec

from ds_xpu.integrations.lightning.accelerator import XPUAccelerator
from ds_xpu.integrations.lightning.packages import PACKAGES, registry, subclass
from ds_xpu.integrations.lightning.strategies import for_xpu, has_xpu_subclass
from ds_xpu.patches.registry import request

__all__ = ["for_xpu"]


def _register(package: str) -> None:
    accelerator = subclass(XPUAccelerator, import_module(f"{package}.accelerators").Accelerator)
    registry(package, "accelerator").register("xpu", accelerator, "Intel GPUs", override=True)
    request(package)  # the patch of that name

    strategies = registry(package, "strategy")
    for name, entry in list(strategies.items()):
        if has_xpu_subclass(entry["strategy"]):
            strategy, options = for_xpu(entry["strategy"]), entry["init_params"]
            strategies.register(name, strategy, entry["description"], override=True, **options)


_installed = [package for package in PACKAGES if find_spec(package.partition(".")[0])]
if not _installed:
    raise ModuleNotFoundError("ds_xpu.lightning needs Lightning: pip install lightning")
for _package in _installed:
    _register(_package)
