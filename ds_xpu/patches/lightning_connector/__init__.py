"""Has `accelerator="auto"` and `"gpu"` choose XPUs, and gives those their strategy."""

from collections.abc import Callable
from functools import partial, wraps
from importlib import import_module
from typing import Any

from ds_xpu import activation, settings
from ds_xpu.integrations.cuda import SWITCH
from ds_xpu.patches import Patch

_METHOD = "_set_parallel_devices_and_init_accelerator"  # the last step before the strategy's
_CHOICES = ("_choose_auto_accelerator", "_choose_gpu_accelerator_backend")
_TRAINER = "trainer.connectors.accelerator_connector:_AcceleratorConnector"
_FABRIC = "connector:_Connector"


def _wrap(package: str, connector_name: str) -> None:
    module, _, name = connector_name.partition(":")
    connector_class = getattr(import_module(f"{package}.{module}"), name)
    stock = getattr(connector_class, _METHOD)

    @wraps(stock)
    def then_adopt(connector: Any) -> None:
        stock(connector)
        if getattr(connector.accelerator, "is_ds_xpu", False):
            from ds_xpu.patches.lightning_connector.adoption import adopt_strategy

            adopt_strategy(connector)

    setattr(connector_class, _METHOD, then_adopt)
    for choice in _CHOICES:
        choose = partial(_xpu_or, getattr(connector_class, choice), package)
        setattr(connector_class, choice, staticmethod(choose))
    if settings.flag(SWITCH):
        connector_class.__init__ = _taking_cuda(connector_class.__init__)


def _taking_cuda(stock: Callable[..., None]) -> Callable[..., None]:
    @wraps(stock)
    def init(connector: Any, *args: Any, **options: Any) -> None:
        if options.get("accelerator") == "cuda":
            options["accelerator"] = "gpu"
        stock(connector, *args, **options)

    return init


def _xpu_or(stock: Callable[[], str], package: str) -> str:
    if not activation.choose().kind:
        return stock()
    from ds_xpu.patches.lightning_connector.registration import register

    register(package)
    return "xpu"


def _patch(package: str, connector: str) -> Patch:
    return Patch(
        name=package,
        reason="Lightning would train on the CPU beside idle XPUs, or with a strategy for CUDA.",
        replaces=tuple(f"{package}.{connector}.{name}" for name in (_METHOD, *_CHOICES)),
        apply=partial(_wrap, package, connector),
        after=package,
    )


TRAINER = _patch("lightning.pytorch", _TRAINER)
FABRIC = _patch("lightning.fabric", _FABRIC)
STANDALONE_TRAINER = _patch("pytorch_lightning", _TRAINER)
STANDALONE_FABRIC = _patch("lightning_fabric", _FABRIC)
