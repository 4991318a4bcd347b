"""DeepSpeed's XPU accelerator, with its defects mended."""

import torch
from deepspeed.accelerator.xpu_accelerator import XPU_Accelerator

from ds_xpu import notices
from ds_xpu.accelerator.shared import SharedAccelerator
from ds_xpu.hardware import devices
from ds_xpu.launch import rank
from ds_xpu.launch.collectives import choose_backend
from ds_xpu.launch.placement import Placement
from ds_xpu.launch.triton_check import triton_can_compile


class XpuAccelerator(SharedAccelerator, XPU_Accelerator):
    def _devices(self) -> devices.Devices:
        return devices.xpu_devices()

    def _backend(self) -> str:
        return choose_backend(
            has_xccl=torch.distributed.is_backend_available("xccl"),
            has_ccl=torch.distributed.is_backend_available("ccl"),
        )

    def _take_device(self, placement: Placement) -> None:
        if placement.world_size > 1:
            rank.warn_of_hazards()
        rank.take_xpu(placement)

    def is_fp16_supported(self) -> bool:
        return not self.is_available() or torch.xpu.get_device_properties().has_fp16

    def is_fp64_supported(self) -> bool:
        return not self.is_available() or torch.xpu.get_device_properties().has_fp64

    def is_triton_supported(self) -> bool:
        # On a yes, DeepSpeed leaves torch's ops for Triton's and has no way back.
        return self.is_available() and triton_can_compile()

    def default_stream(self, device_index: int | None = None) -> torch.xpu.Stream:
        return devices.default_stream(device_index)

    def reset_max_memory_allocated(self, device_index: int | None = None) -> None:
        torch.xpu.reset_peak_memory_stats(device_index)

    def reset_max_memory_cached(self, device_index: int | None = None) -> None:
        torch.xpu.reset_peak_memory_stats(device_index)

    def available_memory(self, device_index: int | None = None) -> int:
        try:
            return torch.xpu.mem_get_info(device_index)[0]
        except RuntimeError as error:
            if "available free memory" not in str(error):
                raise
            notices.warn_once(
                "this driver cannot report free memory, so the figure leaves out other processes."
            )
            return self.total_memory(device_index) - self.memory_reserved(device_index)

    # DeepSpeed's XPU class passes these a device, which torch has deprecated.
    def _torch_pin_memory(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.pin_memory()

    def _torch_is_pinned(self, tensor: torch.Tensor) -> bool:
        return tensor.is_pinned()
