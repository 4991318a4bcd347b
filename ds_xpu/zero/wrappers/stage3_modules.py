"""The wrapper for ZeRO-3 with DeepSpeed's own gathering, which goes module by module."""

import math
from collections import defaultdict
from functools import partial
from itertools import chain
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.utils import is_model_parallel_parameter
from torch import Tensor

from ds_xpu.ops.optimizers.square_sums import square_sums
from ds_xpu.zero import stock_step_asked_for
from ds_xpu.zero.gathering.by_module import ByModule
from ds_xpu.zero.route import Route
from ds_xpu.zero.step import norm
from ds_xpu.zero.step.readback import Scope
from ds_xpu.zero.wire.agreement import OTHER_PATHS, Checksum
from ds_xpu.zero.wrappers.stage3 import Stage3


class Stage3Modules(Stage3):
    def __init__(self, engine: Any, route: Route, *args: Any, **kwargs: Any) -> None:
        self._reads_norm_in_place = not stock_step_asked_for()
        self._reduced = Checksum()
        super().__init__(engine, route, *args, **kwargs)

    def initialize_ds_offload(self, *args: Any, **kwargs: Any) -> Any:
        return ByModule(*args, **kwargs)

    # The backward pass.

    def create_reduce_and_remove_grad_hooks(self) -> None:
        super().create_reduce_and_remove_grad_hooks()
        for param in chain(*self.fp16_groups):
            self._grad_acc_hooks.append(param.register_hook(partial(self._before_gradient, param)))

    def _before_gradient(self, param: Any, _grad: Tensor) -> None:
        """Under reentrant checkpoints, a module that is used twice has two gradients."""
        dtype = self.get_param_comm_dtype(param)
        if param.grad is not None and any(each is param for each in self.ipg_buckets[dtype].params):
            self._DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads(dtype)

    def _gradient_averaging_world_size(self, params: list[Any], *args: Any) -> int:
        """DeepSpeed calls this once for each bucket, with the parameters in their final order."""
        self._reduced.add([param.ds_id for param in params])
        return super()._gradient_averaging_world_size(params, *args)

    def discard_gradients(self) -> None:
        super().discard_gradients()
        self._reduced = Checksum()
        for bucket in self.ipg_buckets.values():
            bucket.clear_params()
        if self.offload_optimizer:
            self.reset_cpu_buffers()

    # The step.

    def check_ranks(self) -> None:
        for trail in self._reduced, self.parameter_offload.gathered:
            trail.check(self.dp_process_group, self.readback, OTHER_PATHS)

    def _scaled_norm(self) -> float:
        """inf if the step is to be skipped."""
        counted: dict[Scope, list[Tensor]] = defaultdict(list)
        copies: list[Tensor] = []
        for index, params in enumerate(self.fp16_groups):
            partition_group = self._get_param_partition_group(params[0])
            distinct = self._grad_norm_counts_every_rank(params, partition_group)
            model_group = None if distinct else self.model_parallel_group
            ours = counted[partition_group, model_group, self._autoep_expert_parallel_group(params)]
            counts_all = distinct or self.model_parallel_rank == 0
            for param, grad in zip(params, self.averaged_gradients[index], strict=True):
                (ours if counts_all or is_model_parallel_parameter(param) else copies).append(grad)

        everywhere = (self.dp_process_group, self.model_parallel_group, None)
        found = norm.read_gradients(
            self.readback,
            counted,
            copies,
            everywhere if self.dtype == torch.float16 else None,
            self._norm_limit,
        )
        return math.inf if found.overflow else found.norm

    # The norm under offload, which DeepSpeed takes from an fp64 copy of each gradient.

    def _constant_buffered_norm2(self, input: Tensor, *args: Any) -> Tensor:
        in_place = self.offload_optimizer and self._reads_norm_in_place
        if in_place and get_accelerator().on_accelerator(input):
            return square_sums([input], input.device)
        return super()._constant_buffered_norm2(input, *args)

    def complete_grad_norm_calculation_for_cpu_offload(self, params: list[Tensor]) -> Tensor:
        norm.sums_to_norms(self.norm_for_param_grads)
        return super().complete_grad_norm_calculation_for_cpu_offload(params)
