"""Lightning's accelerator interface on XPUs, or on host devices in their place."""

import logging
from collections.abc import Sequence
from typing import Any

import torch

from ds_xpu.integrations.devices import device_count, device_type
from ds_xpu.integrations.lightning.packages import package_of


class XPUAccelerator:
    is_ds_xpu = True

    @staticmethod
    def name() -> str:
        return "xpu"

    @staticmethod
    def is_available() -> bool:
        return device_count() > 0

    @staticmethod
    def auto_device_count() -> int:
        return device_count()

    @staticmethod
    def parse_devices(devices: int | str | Sequence[int]) -> list[int]:
        return _device_indices(devices, device_count())

    @staticmethod
    def get_parallel_devices(devices: Sequence[int]) -> list[torch.device]:
        # DeepSpeedStrategy needs an index on host devices too.
        return [torch.device(device_type(), index) for index in devices]

    def setup_device(self, device: torch.device) -> None:
        if device.type != device_type():
            raise ValueError(f'accelerator="xpu" was given a strategy whose device is {device}.')
        if device.type == "xpu":
            torch.xpu.set_device(device)

    def setup(self, trainer: Any) -> None:
        # Trainer has just said "GPU available: False", as it knows only CUDA and MPS.
        log = logging.getLogger(package_of(type(trainer)))
        log.info("Rank %d runs on %s", trainer.global_rank, trainer.strategy.root_device)

    def get_device_stats(self, device: torch.device) -> dict[str, Any]:
        return torch.xpu.memory_stats(device) if device.type == "xpu" else {}

    def teardown(self) -> None:
        torch.xpu.empty_cache()


def _device_indices(devices: int | str | Sequence[int], count: int) -> list[int]:
    """Reads `devices` as Lightning does for CUDA: 2, "2", -1, [0, 1], "0,1" or "1,"."""
    wanted: Any = devices
    try:
        if isinstance(devices, str):
            numbers = [int(word) for word in devices.split(",") if word.strip()]
            wanted = numbers if "," in devices else int(devices)
        if isinstance(wanted, int):
            wanted = range(count if wanted == -1 else min(wanted, count + 1))
        indices = list(wanted)
    except (TypeError, ValueError):
        indices = []
    if not indices or any(type(index) is not int for index in indices):
        raise ValueError(f"devices={devices!r} is not a count, -1 or a list of device indices.")
    if len(set(indices)) < len(indices):
        raise ValueError(f"devices={devices!r} names a device twice.")
    if not set(indices) <= set(range(count)):
        raise ValueError(f"devices={devices!r} asks for more than the {count} visible here.")
    return indices
