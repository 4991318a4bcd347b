"""The DS_XPU_* variables, parsed."""

import os
from pathlib import Path

MAX_HOST_DEVICES = 64
_YES = ("1", "true", "yes", "on")
_NO = ("0", "false", "no", "off")

# Every variable that ds_xpu reads, for the report's check. A patch names its own switch.
SWITCHES = (
    "DS_XPU_DISABLE",
    "DS_XPU_REQUIRE_KERNELS",
    "DS_XPU_BIND_CPUS",
    "DS_XPU_FUSED_STEP",
    "DS_XPU_MAP_CUDA",
)
VALUES = ("DS_XPU_HOST_DEVICES", "DS_XPU_BACKEND", "DS_XPU_CACHE")


def flag(name: str, default: bool = False) -> bool:
    value = os.environ.get(name, "")
    if not value.strip():
        return default
    if value.strip().lower() not in _YES + _NO:
        raise ValueError(f"{name}={value!r} is neither on nor off. Set it to 1 or 0.")
    return value.strip().lower() in _YES


def host_devices() -> int:
    """How many host devices the user asked for; 0 when host mode is off."""
    value = os.environ.get("DS_XPU_HOST_DEVICES", "").strip() or "0"
    if not value.isdecimal() or int(value) > MAX_HOST_DEVICES:
        raise ValueError(
            f"DS_XPU_HOST_DEVICES={value!r} is not a number of devices from 0 to "
            f"{MAX_HOST_DEVICES}."
        )
    return int(value)


def cache_dir() -> Path:
    from platformdirs import user_cache_path  # slow to import, and only kernels need it

    chosen = os.environ.get("DS_XPU_CACHE")
    return Path(chosen).expanduser().absolute() if chosen else user_cache_path("ds_xpu")
