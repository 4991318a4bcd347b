"""Lightning's four packages: their registries, and our subclasses of their classes."""

import copyreg
from abc import ABCMeta
from functools import cache
from importlib import import_module
from typing import Any, Literal

PACKAGES = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")


class _Joined(ABCMeta):
    """Marks the classes made here, which pickle cannot find by name. ddp_spawn pickles them."""


def package_of(cls: type) -> str:
    """Which of Lightning's packages `cls` comes from, or else its nearest base."""
    modules = (base.__module__ for base in cls.__mro__)
    return next(name for module in modules for name in PACKAGES if module.startswith(f"{name}."))


def registry(package: str, kind: Literal["accelerator", "strategy"]) -> Any:
    module = import_module(f"{package}.{'strategies' if kind == 'strategy' else 'accelerators'}")
    name = f"{kind.upper()}_REGISTRY" if "fabric" in package else f"{kind.title()}Registry"
    return getattr(module, name)


@cache
def subclass(mixin: type, stock: type) -> Any:
    return _Joined(f"XPU{stock.__name__}", (mixin, stock), {"__module__": __name__, "stock": stock})


def _reduce_class(cls: Any) -> Any:
    # A user's class that derives from one of ours has a name to be found by.
    return (subclass, cls.__bases__) if cls.__module__ == __name__ else cls.__qualname__


copyreg.pickle(_Joined, _reduce_class)
