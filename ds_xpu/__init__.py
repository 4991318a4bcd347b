"""DeepSpeed on Intel GPUs.

Every interpreter imports this module at start, through the .pth file, so it loads nothing eagerly.
"""

__version__ = "0.4.0"

TYPE_CHECKING = False  # type checkers take it for typing's, which is slow to import
if TYPE_CHECKING:
    from ds_xpu import ops as ops
    from ds_xpu import optim as optim
    from ds_xpu.integrations.data_parallel import DataParallel as DataParallel
    from ds_xpu.integrations.relaunch import use_all_devices as use_all_devices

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
