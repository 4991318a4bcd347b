"""The host memory of an offloaded job: whether it fits, and tensors in it."""

import ctypes
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from torch import Tensor

from ds_xpu.hardware import ram
from ds_xpu.runtime.host_memory import host_empty
from ds_xpu.zero import offloads_to
from ds_xpu.zero.agreement import ranks_agree
from ds_xpu.zero.layout import BYTES_OF_8_BIT_MOMENTS
from ds_xpu.zero.step.norm import current_device

_GIB = 2**30


class Home:
    def __init__(self, zero_config: Any) -> None:
        self.device = current_device()
        sections = (zero_config.offload_optimizer, zero_config.offload_param)
        # DeepSpeed's default is not to pin, but then no copy runs beside the model.
        self._pinned = not any(
            "pin_memory" in each.model_fields_set and not each.pin_memory
            for each in filter(offloads_to, sections)
        )

    def empty(self, size: int, dtype: torch.dtype) -> Tensor:
        return host_empty(size, dtype, self.device, self._pinned)

    def copy_of(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        room = self.empty(tensor.numel(), dtype or tensor.dtype)
        return room.view(tensor.shape).copy_(tensor.detach())


def give_back_freed_memory() -> None:
    """What held the weights before, which torch's pinned allocator and libc would keep."""
    if not get_accelerator().is_synchronized_device():
        empty = getattr(torch.accelerator, "empty_host_cache", None)
        (empty or torch._C._host_emptyCache)()
    ctypes.CDLL(None).malloc_trim(0)


def check_fits(engine: Any) -> None:
    """Before anything is allocated. Weights that are on the host already only move."""
    zero, ranks = engine._config.zero_config, engine.seq_dp_world_size
    on_this_node = min(get_accelerator().device_count(), ranks) / ranks
    weight, summed = (dtype.itemsize for dtype in engine.get_data_types())
    params = list(engine.module.parameters())
    sizes = {param: getattr(param, "ds_numel", param.numel()) for param in params}
    trained = sum(size for param, size in sizes.items() if param.requires_grad)
    moves_weights = zero.stage == 3 and offloads_to(zero.offload_param)
    arriving = (size for p, size in sizes.items() if not getattr(p, "ds_tensor", p).is_cpu)
    weights = weight * sum(arriving) if moves_weights else 0

    def needed(master: int, moments: float) -> float:
        state = moments + summed + (0 if moves_weights and master == weight else master)
        return (
            weights + state * trained * bool(offloads_to(zero.offload_optimizer))
        ) * on_this_node

    master = 2 if engine.bf16_master_weights_and_gradients() else 4
    is_8_bit = type(engine.basic_optimizer).__name__ == "AdamW8bit"
    asked, free = (
        needed(master, BYTES_OF_8_BIT_MOMENTS if is_8_bit else 2 * master),
        ram.available(),
    )
    # Also so that no rank allocates before every rank has looked.
    if ranks_agree(asked <= free) and asked <= free:
        return
    least = needed(2, BYTES_OF_8_BIT_MOMENTS)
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
