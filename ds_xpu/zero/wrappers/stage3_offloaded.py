"""The wrapper for ZeRO-3 with `offload_optimizer`, `offload_param` or both."""

from itertools import chain
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from torch import Tensor

from ds_xpu.zero import offloads_to
from ds_xpu.zero.allocator import make_room_for_a_lasting_tensor
from ds_xpu.zero.frozen import codes
from ds_xpu.zero.offload.host_sums import HostSums
from ds_xpu.zero.offload.pinned import PinnedMemory, check_fits, give_back_freed_memory
from ds_xpu.zero.offload.streaming import Streaming
from ds_xpu.zero.reduction.sums import Sums
from ds_xpu.zero.route import Route
from ds_xpu.zero.section import section_of
from ds_xpu.zero.step.update import Shard
from ds_xpu.zero.wrappers.stage3_blocks import Stage3Blocks


class Stage3Offloaded(Stage3Blocks):
    def __init__(self, engine: Any, route: Route, *args: Any, **kwargs: Any) -> None:
        check_fits(engine, route)
        self._pinned = PinnedMemory(engine._config.zero_config)
        self.streaming = Streaming(self._pinned)
        self._offloads_state = bool(offloads_to(kwargs["offload_optimizer_config"]))
        self._flat_sums: list[Tensor] = []
        if section := kwargs["offload_param_config"]:  # we pin the weights, once they are flat
            kwargs["offload_param_config"] = section.model_copy(update={"pin_memory": False})
        super().__init__(engine, route, *args, **kwargs | {"offload_optimizer_config": None})

    # What DeepSpeed's constructor would allocate on the device, or pin with torch's allocator.

    def _partition_dtypes(self) -> list[torch.dtype]:
        """DeepSpeed offloads one type only. Here each sub-group has a buffer of its own type."""
        dtypes = super()._partition_dtypes()
        return dtypes[:1] if self.offload_param else dtypes

    def _create_param_groups_fp16_flat_cpu_memory(self) -> None:
        for group in self.trainable_param_groups:
            size = sum(param.partition_numel() for param in group["params"])
            self.param_groups_fp16_flat_cpu_memory.append(torch.empty(size, device="meta"))
        trained = set(chain(*(group["params"] for group in self.trainable_param_groups)))
        room = section_of(self.engine._config).frozen_bytes_on_card
        room -= codes.bytes_on_card(self.module)
        for param in self.module.parameters():
            ours = param.ds_tensor
            if param in trained or not ours.is_cpu or codes.packed_of(param) is not None:
                continue
            if ours.nbytes <= room:
                room -= ours.nbytes
                param.ds_tensor = ours.to(self._pinned.device)
                vars(param.ds_tensor).update(vars(ours))
            else:
                ours.data = self._pinned.copy_of(ours)

    def _move_to_flat_buffer(
        self, param_list: Any, flat_buffer: Tensor, avoid_copy: bool = False
    ) -> None:
        if flat_buffer.is_meta:
            flat_buffer = self._pinned.empty(len(flat_buffer), param_list[0].ds_tensor.dtype)
            self.fp16_partitioned_groups_flat[-1] = flat_buffer
        super()._move_to_flat_buffer(param_list, flat_buffer, avoid_copy)

    def _setup_for_real_optimizer(self, *args: Any, **kwargs: Any) -> None:
        give_back_freed_memory()
        super()._setup_for_real_optimizer(allocate_grad_partitions=False)

    def _create_fp32_partitions(self, *args: Any, **kwargs: Any) -> None:
        if not self._offloads_state:
            return super()._create_fp32_partitions()
        self.aliased_fp32_sub_groups = set()
        for index, weights in enumerate(self.fp16_partitioned_groups_flat):
            if weights.is_cpu and weights.dtype == self.master_weights_and_grads_dtype:
                self.aliased_fp32_sub_groups.add(index)
                master = weights.detach()
            else:
                master = self._pinned.copy_of(weights, self.master_weights_and_grads_dtype)
            self.fp32_partitioned_groups_flat.append(master.requires_grad_())
        for group in self.optimizer.param_groups:
            group["params"] = []

    def initialize_optimizer_states(self) -> None:
        """DeepSpeed makes a gradient here, and drops it."""

    # Gradients.

    def _new_sums(self) -> Sums:
        return HostSums() if self._offloads_state else Sums()

    def _sum_of(self, param: Any) -> Tensor:
        if not self._flat_sums:
            self._allocate_sums()
        return super()._sum_of(param)

    def _allocate_sums(self) -> None:
        make_room_for_a_lasting_tensor()
        by_id = self._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition
        for params, master in zip(self.fp16_groups, self.fp32_partitioned_groups_flat, strict=True):
            dtype = self._grad_accumulation_dtype(params[0])
            if self._offloads_state:
                flat = self._pinned.empty(len(master), dtype)
            else:
                flat = torch.empty_like(master, dtype=dtype)
            parts = flat.split([param.partition_numel() for param in params])
            by_id.update(zip((param.ds_id for param in params), parts, strict=True))
            self._flat_sums.append(flat)

    def backward_prologue(self) -> None:
        super().backward_prologue()
        self._sum_of(self.fp16_groups[0][0])  # so that it is allocated on the main stream

    def _get_fp32_grad_state_partition(self, param: Any, release_swap_buffers: bool) -> Any:
        self._sum_of(param)
        self.sums.expose()
        return super()._get_fp32_grad_state_partition(param, release_swap_buffers)

    def update_fp32_grad_for_param_vectorized(self, update_func: Any, param_list: Any) -> None:
        self._sum_of(self.fp16_groups[0][0])
        self.sums.expose()
        super().update_fp32_grad_for_param_vectorized(update_func, param_list)

    # The step.

    def _update(self, index: int, shard: Shard, scale: float) -> None:
        self.streaming.update(self.optimizer, shard._replace(grads=[self._flat_sums[index]]), scale)

    def fused_step(self) -> None:
        super().fused_step()
        get_accelerator().synchronize()  # so that the host may read its state

    # Checkpoints.

    def checkpoint_event_prologue(self) -> None:
        """Frees the gradients' buffers, since saving and loading need that much memory."""
        super().checkpoint_event_prologue()
        self.engine.checkpoint_engine.mmap = True
        if not self.sums.written:
            self._flat_sums.clear()
            self.averaged_gradients.clear()
            self._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition.clear()

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super().load_state_dict(*args, **kwargs)
        self.streaming.pin_loaded_state(self.optimizer)
