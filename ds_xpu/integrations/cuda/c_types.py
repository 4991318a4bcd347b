"""Changes torch's C types in place, so that `isinstance` and pickles still know them."""

import ctypes
from collections.abc import Callable
from typing import Any

_FLAGS_AT = 21 * ctypes.sizeof(ctypes.c_void_p)  # tp_flags, in CPython's PyTypeObject
_IMMUTABLE = 1 << 8
_NEW_SLOT = 65  # Py_tp_new


def unlock(kind: type) -> None:
    flags = ctypes.c_ulong.from_address(id(kind) + _FLAGS_AT)
    if flags.value != kind.__flags__:
        raise RuntimeError("This Python lays its types out in a way that ds_xpu does not know.")
    flags.value &= ~_IMMUTABLE


def constructor(kind: type) -> Callable[[type, tuple[Any, ...], dict[str, Any]], Any]:
    """The C function itself. `kind.__new__` would call whatever takes its place."""
    objects = [ctypes.py_object] * 4
    get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)
    return ctypes.PYFUNCTYPE(*objects)(
        get_slot(("PyType_GetSlot", ctypes.pythonapi))(kind, _NEW_SLOT)
    )
