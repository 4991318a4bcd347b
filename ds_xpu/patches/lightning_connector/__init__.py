"""Lets `accelerator="xpu"` choose its strategy. `ds_xpu.lightning` asks for these by name."""

from functools import partial, wraps
from importlib import import_module
from typing import Any

from ds_xpu.patches import Patch

_METHOD = "_set_parallel_devices_and_init_accelerator"  # the last step before the strategy's
_TRAINER = "trainer.connectors.accelerator_connector:_AcceleratorConnector"
_FABRIC = "connector:_Connector"


def _wrap(connector_name: str) -> None:
    from ds_xpu.patches.lightning_connector.adoption import adopt_strategy

    module, _, name = connector_name.partition(":")
    connector_class = getattr(import_module(module), name)
    stock = getattr(connector_class, _METHOD)

    @wraps(stock)
    def then_adopt(connector: Any) -> None:
        stock(connector)
        if getattr(connector.accelerator, "is_ds_xpu", False):
            adopt_strategy(connector)

    setattr(connector_class, _METHOD, then_adopt)


def _patch(package: str, connector: str) -> Patch:
    return Patch(
        name=package,
        reason='With accelerator="xpu", Lightning would use a CPU or CUDA strategy.',
        replaces=(f"{package}.{connector}.{_METHOD}",),
        apply=partial(_wrap, f"{package}.{connector}"),
        after=package,
        unneeded=lambda: "only a program that imports ds_xpu.lightning needs it",
    )


TRAINER = _patch("lightning.pytorch", _TRAINER)
FABRIC = _patch("lightning.fabric", _FABRIC)
STANDALONE_TRAINER = _patch("pytorch_lightning", _TRAINER)
STANDALONE_FABRIC = _patch("lightning_fabric", _FABRIC)
