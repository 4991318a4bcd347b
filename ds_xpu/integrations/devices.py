"""The devices that a framework may train on: XPUs, or host devices in their place."""

import torch

from ds_xpu.activation import choose
from ds_xpu.hardware.devices import host_devices


def device_type() -> str:
    return "cpu" if choose().kind == "host" else "xpu"


def device_count() -> int:
    return len(host_devices().entries) if device_type() == "cpu" else torch.xpu.device_count()
