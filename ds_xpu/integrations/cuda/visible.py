"""CUDA_VISIBLE_DEVICES, from the shell or set by the script, becomes Level Zero's mask."""

import os
from typing import Any

from ds_xpu.integrations.cuda.callers import note, user_asks

_CUDA, _MASK = "CUDA_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"
_NO_DEVICE = "9999"  # an empty mask would show them all


def _translate(value: str) -> None:
    entries = [entry.strip() for entry in value.split(",") if entry.strip()]
    if entries == ["-1"] or not entries:
        entries = [_NO_DEVICE]
    if not all(entry.isdecimal() for entry in entries):
        raise ValueError(f"{_CUDA}={value!r} must list XPUs by number, as in {_CUDA}=0,1.")
    note(_CUDA)
    os.environ[_MASK] = ",".join(entries)


class _Environment(os._Environ):
    def __setitem__(self, name: Any, value: Any) -> None:
        if name == _CUDA and user_asks():
            _translate(value)
        super().__setitem__(name, value)

    def setdefault(self, name: Any, value: Any = None) -> Any:
        if name == _CUDA and not {_CUDA, _MASK} & self.keys():
            _translate(value)
        return super().setdefault(name, value)


def install() -> None:
    # A mask that is there already is the user's, or a launcher's choice from within this list.
    if _CUDA in os.environ and _MASK not in os.environ:
        _translate(os.environ[_CUDA])
    os.environ.__class__ = _Environment
