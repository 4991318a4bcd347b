"""The wrapper for ZeRO-1 and ZeRO-2 with `offload_optimizer`."""

from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from torch import Tensor

from ds_xpu.zero.offload.host_sums import HostSums
from ds_xpu.zero.offload.pinned import PinnedMemory, check_fits, give_back_freed_memory
from ds_xpu.zero.offload.streaming import Streaming
from ds_xpu.zero.route import Route
from ds_xpu.zero.step.update import Shard
from ds_xpu.zero.wrappers.stage12_scattered import Stage12Scattered


class Stage12Offloaded(Stage12Scattered):
    def __init__(self, engine: Any, route: Route, *args: Any, **kwargs: Any) -> None:
        check_fits(engine, route)
        self._pinned = PinnedMemory(engine._config.zero_config)
        self.streaming = Streaming(self._pinned)
        self._shares: dict[int, Tensor] = {}  # pinning takes seconds, so these stay
        self._fresh: dict[int, Tensor] = {}
        # DeepSpeed then makes the masters on the host, and pins nothing.
        section = kwargs["offload_optimizer_config"].model_copy(update={"pin_memory": False})
        super().__init__(engine, route, *args, **kwargs | {"offload_optimizer_config": section})

    def _configure_master_weights(self, *args: Any, **kwargs: Any) -> torch.dtype:
        """DeepSpeed would demand its CPU Adam."""
        return super()._configure_master_weights(*args, **kwargs | {"offload_enabled": False})

    def initialize_optimizer_states(self) -> None:
        """From here on DeepSpeed knows nothing of the offload."""
        self.cpu_offload = False
        self.param_buffer_of_bit16_for_cpu_offload_groups.clear()
        self.temp_grad_buffer_for_cpu_offload = self.temp_grad_buffer_for_gpu_offload = None
        for master in self.single_partition_of_fp32_groups:
            master.data = self._pinned.copy_of(master)
        give_back_freed_memory()

    def _new_sums(self) -> HostSums:
        return HostSums()

    def _new_share(self, index: int) -> Tensor:
        if index not in self._shares:
            size = len(self.single_partition_of_fp32_groups[index])
            self._shares[index] = self._pinned.empty(size, self.gradient_accumulation_dtype)
        return self._shares[index]

    def _update(self, index: int, scale: float) -> None:
        weights = self._own_weights(index)
        if self.wire.ranks > 1:
            weights = self._fresh[index] = torch.empty_like(weights)
        master, grad = self.single_partition_of_fp32_groups[index], self.scatter.shares[index]
        shard = Shard(self.optimizer.param_groups[0], master, [grad], weights)
        self.streaming.update(self.optimizer, shard, scale)

    def _new_weights(self, index: int) -> Tensor:
        fresh = self._fresh.pop(index)
        if self._is_watched:  # they were made in DeepSpeed's order
            self.scatter.layouts[index].exchange(fresh, self.wire)
        return fresh

    def _share_weights(self) -> None:
        if self.wire.ranks > 1:
            if self._is_watched:  # the host is about to put the state back in our order
                get_accelerator().synchronize()
            super()._share_weights()
        get_accelerator().synchronize()  # so that the host may read its state

    def checkpoint_event_prologue(self) -> None:
        """Frees the gradients' buffers, since saving and loading need that much memory."""
        super().checkpoint_event_prologue()
        self.engine.checkpoint_engine.mmap = True
        if not self.scatter.shares:
            self._shares.clear()

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super().load_state_dict(*args, **kwargs)
        self.streaming.pin_loaded_state(self.optimizer)
        self._relink_hp_params_optimizer_state()
