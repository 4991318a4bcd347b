"""The two choices of strategy that Lightning's registries do not reach.

For one device it builds a strategy on the CPU without asking the accelerator, and it uses a
strategy object such as `DDPStrategy(...)` as given. Fabric never shows the accelerator its
strategy, so both are corrected on the connector, while it builds a Trainer or a Fabric. A strategy
that would still assume CUDA is refused here.
"""

from importlib import import_module
from typing import Any

from ds_xpu.integrations.lightning.packages import package_of, registry
from ds_xpu.integrations.lightning.strategies import XPUStrategy, for_xpu, has_xpu_subclass


def adopt_strategy(connector: Any) -> None:
    strategy = connector._strategy_flag
    devices = connector.accelerator.get_parallel_devices(connector._devices_flag)
    package = package_of(type(connector))
    alone = len(devices) == 1 and connector._num_nodes_flag == 1
    if strategy == "single_device" or (strategy == "auto" and alone):
        stock = import_module(f"{package}.strategies").SingleDeviceStrategy
        connector._strategy_flag = for_xpu(stock)(devices[0])
        return
    if strategy == "auto":
        return
    if isinstance(strategy, str):
        strategy = registry(package, "strategy").get(strategy)

    if isinstance(strategy, XPUStrategy):
        connector._strategy_flag = strategy
    elif has_xpu_subclass(type(strategy)):
        # The subclasses add no state. Sharing it keeps the user's own object up to date.
        connector._strategy_flag = object.__new__(for_xpu(type(strategy)))
        connector._strategy_flag.__dict__ = strategy.__dict__
    else:
        bases = (cls.__name__ for cls in type(strategy).__mro__ if has_xpu_subclass(cls))
        base = next(bases, "DDPStrategy")
        raise TypeError(
            f'{type(strategy).__name__} assumes CUDA. With accelerator="xpu", use {base} '
            f"itself, or derive your class from ds_xpu.lightning.for_xpu({base})."
        )
