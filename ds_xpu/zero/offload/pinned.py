"""The host memory of an offloaded job: whether it fits, and tensors in it."""

import ctypes
from dataclasses import replace
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from torch import Tensor

from ds_xpu.hardware import measured, ram
from ds_xpu.optim import AdamW8bit
from ds_xpu.runtime.host_memory import host_empty
from ds_xpu.zero import offloads_to
from ds_xpu.zero.footprint.settings import BYTES_OF_8_BIT_MOMENTS, Settings, settings_of
from ds_xpu.zero.footprint.state import State
from ds_xpu.zero.footprint.timeline import without_events
from ds_xpu.zero.route import Route
from ds_xpu.zero.step.norm import current_device
from ds_xpu.zero.wire.agreement import ranks_agree

_GIB = 2**30


class PinnedMemory:
    def __init__(self, zero_config: Any) -> None:
        self.device = current_device()
        sections = (zero_config.offload_optimizer, zero_config.offload_param)
        # DeepSpeed's default is not to pin, but then no copy runs beside the model.
        self._is_pinned = not any(
            "pin_memory" in each.model_fields_set and not each.pin_memory
            for each in filter(offloads_to, sections)
        )

    def empty(self, size: int, dtype: torch.dtype) -> Tensor:
        return host_empty(size, dtype, self.device, self._is_pinned)

    def copy_of(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        room = self.empty(tensor.numel(), dtype or tensor.dtype)
        return room.view(tensor.shape).copy_(tensor.detach())


def give_back_freed_memory() -> None:
    """Returns freed memory to the system. torch's pinned allocator and libc would keep it."""
    # Older XPU builds of torch have no way to empty that allocator.
    if not get_accelerator().is_synchronized_device() and hasattr(
        torch.accelerator, "empty_host_cache"
    ):
        torch.accelerator.empty_host_cache()
    ctypes.CDLL(None).malloc_trim(0)


def check_fits(engine: Any, route: Route) -> None:
    """Refuses a job that the node's RAM cannot hold, before anything is allocated."""
    ranks = engine.seq_dp_world_size
    on_this_node, params = min(get_accelerator().device_count(), ranks), list(engine.parameters())
    model = without_events(engine)
    settings = settings_of(engine._config, ranks, route)
    if isinstance(engine.basic_optimizer, AdamW8bit):
        settings = replace(settings, moments=BYTES_OF_8_BIT_MOMENTS)
    held = (getattr(param, "ds_tensor", param) for param in params)
    there = sum(each.nbytes for each in held if each.is_cpu)
    # With several cards visible, a driver may mirror their memory in the RAM.
    mirrored = measured.load().get("mirrored", 0) * (on_this_node > 1)

    def needed(settings: Settings) -> float:
        state = State(model, settings)
        on_card = sum(part.size for part in state.parts() if not part.offloaded_to)
        to_come = max(on_card - get_accelerator().memory_allocated(), 0) if mirrored else 0
        on_host = state.offloaded() - min(there, state.weights_on_host)
        return (on_host + mirrored * to_come) * on_this_node

    asked, free = needed(settings), ram.available()
    # Also so that no rank allocates before every rank has looked.
    if ranks_agree(asked <= free) and asked <= free:
        return
    least = needed(replace(settings, master=2, moments=BYTES_OF_8_BIT_MOMENTS))
    trained = sum(model.sizes[at] for at in model.trainable)
    cure = (
        f'With bf16 masters and "type": "AdamW8bit" it would need {least / _GIB:.1f} GiB.'
        if least <= free < asked
        else f"About {trained * free / least / 1e9:.2g}B parameters would fit with bf16 masters "
        "and AdamW8bit, and far more with LoRA."
    )
    raise MemoryError(
        f"Offload needs {asked / _GIB:.1f} GiB more of this node's memory, and the job has "
        f"{free / _GIB:.1f} GiB{'' if asked > free else ', but another node has too little'}. "
        f"{cure} `ds_xpu_report plan` finds a config that fits."
    )
