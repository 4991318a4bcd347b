"""Import this module to make `accelerator="xpu"` work in Lightning's Trainer and Fabric."""

from importlib.util import find_spec

from ds_xpu.integrations.lightning.packages import PACKAGES
from ds_xpu.integrations.lightning.strategies import for_xpu
from ds_xpu.patches.lightning_connector.registration import register
from ds_xpu.patches.registry import request

__all__ = ["for_xpu"]


_installed = [package for package in PACKAGES if find_spec(package.partition(".")[0])]
if not _installed:
    raise ModuleNotFoundError("ds_xpu.lightning needs Lightning: pip install lightning")
for _package in _installed:
    register(_package)
    request(_package)  # the patch of that name
