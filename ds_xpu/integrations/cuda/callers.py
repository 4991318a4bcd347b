"""Whose code is asking, and what has been mapped for it."""

import atexit
import os
import sys
from collections.abc import Mapping
from typing import Any

from ds_xpu import notices
from ds_xpu.integrations.cuda import SWITCH

_KNOW_XPUS = sys.stdlib_module_names | {
    *("ds_xpu", "torch", "functorch", "torchvision", "torchaudio", "torchao", "torchmetrics"),
    *("deepspeed", "accelerate", "transformers", "peft", "trl", "diffusers", "safetensors"),
    *("triton", "bitsandbytes", "liger_kernel", "kernels", "llamafactory"),
    *("intel_extension_for_pytorch", "oneccl_bindings_for_pytorch"),
    *("lightning", "lightning_fabric", "pytorch_lightning"),
}
# A script's own modules often have names such as "kernels" or "code".
_ALWAYS_LIBRARIES = ("ds_xpu", "torch", "deepspeed", "accelerate", "transformers")
_STANDARD_LIBRARY = os.path.dirname(os.__file__)

_verdicts: dict[str | None, bool] = {None: False}  # code that torch generates has no module
_mapped: dict[str, None] = {}
joined_as: list[int] = []  # this process's rank, which RANK does not tell under `mp.spawn`


def is_users(module_globals: Mapping[str, Any]) -> bool:
    name = module_globals.get("__name__")
    if name not in _verdicts:
        package, path = str(name).partition(".")[0], module_globals.get("__file__")
        is_installed = not path or path.startswith(_STANDARD_LIBRARY) or "-packages" in path
        is_library = package in _ALWAYS_LIBRARIES or (package in _KNOW_XPUS and is_installed)
        _verdicts[name] = not is_library
    return _verdicts[name]


def user_asks() -> bool:
    """Whether the user's code called the function that calls this."""
    caller = sys._getframe(1).f_back
    return caller is not None and is_users(caller.f_globals)


def note(what: str) -> None:
    if not _mapped:
        atexit.register(_list_mapped, os.getpid())
    _mapped[what] = None


def _list_mapped(process: int) -> None:
    if process == os.getpid() and os.environ.get("RANK", "0") == "0" and not any(joined_as):
        notices.warn(f"{SWITCH} mapped these to the XPU: {', '.join(sorted(_mapped))}.")
