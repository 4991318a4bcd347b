"""DeepSpeed engines on one device, with the fused step or the stock one."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator

from ds_xpu.patches import registry


def apply_patches() -> None:
    """Under DeepSpeed's CUDA accelerator ds_xpu's wrappers stay away unless asked for."""
    for name in ("zero", "saved_parameters", "frozen_weights", "checkpoint_offload"):
        registry.request(name)


def config(stage: int, optimizer: str = "AdamW", bf16_masters: bool = False) -> dict[str, Any]:
    small = {"bf16_master_weights_and_grads": bf16_masters, "bf16_optimizer_states": bf16_masters}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 1.0,
        "optimizer": {"type": optimizer, "params": {"lr": 1e-5, "weight_decay": 0.1}},
        "bf16": {"enabled": True, **small},
        "zero_optimization": {"stage": stage},
    }


def join_alone(backend: str | None = None) -> None:
    if not torch.distributed.is_initialized():
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        for library in ("GLOO", "NCCL"):
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", "lo")
        backend = backend or get_accelerator().communication_backend_name()
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)


@contextmanager
def engine_for(model: torch.nn.Module, config: dict[str, Any], fused: bool) -> Iterator[Any]:
    apply_patches()
    join_alone()
    with patch.dict(os.environ, DS_XPU_FUSED_STEP=str(int(fused))):
        engine = deepspeed.initialize(
            model=model, model_parameters=model.parameters(), config=config
        )[0]
    try:
        yield engine
    finally:
        engine.destroy()


def free_memory() -> None:
    gc.collect()
    get_accelerator().empty_cache()
