"""Host devices: ranks on the CPU that run the same SYCL kernels, for rehearsing a job."""

import torch
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

from ds_xpu.accelerator.shared import SharedAccelerator
from ds_xpu.hardware import devices
from ds_xpu.launch import rank
from ds_xpu.launch.placement import Placement


class HostAccelerator(SharedAccelerator, CPU_Accelerator):
    """Keeps the name "cpu", since DeepSpeed makes torch devices from it."""

    def _devices(self) -> devices.Devices:
        return devices.host_devices()

    def _backend(self) -> str:
        return "gloo"

    def _take_device(self, placement: Placement) -> None:
        rank.take_host_device(placement)

    def device(self, device_index: int | None = None) -> torch.device:
        return torch.device("cpu")

    def current_device(self) -> int:
        placement = rank.current_placement()
        return placement.local_rank if placement else 0

    def set_rng_state(self, new_state: torch.Tensor, device_index: int | None = None) -> None:
        torch.set_rng_state(new_state)

    def is_fp16_supported(self) -> bool:
        return True  # DeepSpeed asks for fp16 instructions, but torch computes it on any CPU

    def export_envs(self) -> list[str]:
        return [*super().export_envs(), "GLOO_SOCKET_IFNAME"]
