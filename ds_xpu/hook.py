"""The import hook: it calls a function of ours right after certain modules load.

Every interpreter runs `install` at start, so this imports nothing that Python has not loaded yet.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_ACTIVATION = {
    "torch": "ds_xpu.activation:after_torch",
    "deepspeed.accelerator.real_accelerator": "ds_xpu.activation:after_deepspeed",
    "ds_xpu.optim": "ds_xpu.patches.registry:after_our_optimizers",
}
# The patches are looked for only once one of these starts to load.
PATCHABLE = (
    "torch",
    "deepspeed",
    "accelerate",
    "transformers",
    "trl",
    "peft",
    "bitsandbytes",
    "lightning",
    "lightning_fabric",
    "pytorch_lightning",
)
# Module to watch -> "module:function" to call with it. The patches fill this in.
AFTER_IMPORT: dict[str, str] = {}


class _Finder:
    def __init__(self) -> None:
        self._searching: set[str] = set()

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        watched = name in _ACTIVATION or name in PATCHABLE or name in AFTER_IMPORT
        # Another hook that asks all the finders, as this one does, would otherwise loop with it.
        if name in self._searching or not watched:
            return None
        self._searching.add(name)
        try:
            specs = (finder.find_spec(name, path, target) for finder in _finders())
            spec = next(filter(None, specs), None)
        finally:
            self._searching.remove(name)
        if spec and spec.loader and not isinstance(spec.loader, _Loader):
            spec.loader = _Loader(spec.loader)
        return spec


class _Loader:
    """Stands in for a module's real loader until the module runs."""

    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        from ds_xpu import settings

        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        enabled = not settings.flag("DS_XPU_DISABLE")
        if enabled and name in PATCHABLE:
            _function("ds_xpu.patches.registry:watch")()
        self._loader.exec_module(module)
        for table in _ACTIVATION if enabled else {}, AFTER_IMPORT:
            if name in table:
                # Some modules put another object in their place as they load.
                _function(table[name])(sys.modules.get(name, module))


def _function(name: str) -> "Any":
    owner, function = name.split(":")
    return getattr(__import__(owner, fromlist=[function]), function)


def _finders() -> "list[Any]":
    return [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]


def install() -> None:
    # Python can read a .pth file twice, as it does in a virtual environment.
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
