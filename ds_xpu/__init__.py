"""DeepSpeed on Intel GPUs.

Every interpreter imports this module at start, through the .pth file, so it loads nothing eagerly.
"""

__version__ = "0.1.0"

_LAZY_NAMES = {
    "DataParallel": "ds_xpu.integrations.data_parallel",
    "use_all_devices": "ds_xpu.integrations.relaunch",
}
_LAZY_MODULES = ("ops", "optim")


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name in _LAZY_MODULES:
        return import_module(f"{__name__}.{name}")
    if name in _LAZY_NAMES:
        return getattr(import_module(_LAZY_NAMES[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
