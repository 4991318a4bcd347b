"""All that our wrappers use of DeepSpeed's, as one Protocol for each.

Under mypy, each `Stock...` name is its Protocol, so a wrapper can use nothing that is not listed
here. At run time it is DeepSpeed's class, and tests/upstream/ holds that to the Protocol.
"""

from collections.abc import Container, Iterable
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor


class Passes(Protocol):
    """DeepSpeed's `ZeROOptimizer`, which our wrappers without ZeRO add to their bases."""

    _backward_active_depth: int

    def backward_prologue(self) -> None: ...
    def exit_backward(self) -> None: ...
    def clear_backward_seen_flag(self) -> None: ...
    def scale_if_loss(self, value: Any) -> Any: ...


class AnyWrapper(Protocol):
    optimizer: Any
    overflow: bool
    clip_grad: float
    _global_grad_norm: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...
    def step(self, closure: Any = None) -> Any: ...
    def zero_grad(self, set_to_none: bool = True) -> None: ...
    def state_dict(self) -> Any: ...
    def load_state_dict(self, *args: Any, **kwargs: Any) -> None: ...


class Stage0(AnyWrapper, Protocol):
    mpu: Any
    fp16_groups: list[list[Tensor]]
    loss_scale_config: Any
    custom_loss_scaler: bool

    def initialize_optimizer_states(self) -> None: ...
    def _update_scale(self, *args: Any) -> None: ...
    def _skip_invalid_grad_norm(self) -> bool: ...


class Stage0Flat(Stage0, Protocol):
    timers: Any
    fp16_groups_flat: list[Tensor]
    fp32_groups_flat: list[Tensor]


class Stage0PerTensor(Stage0, Protocol):
    fp32_groups: list[list[Tensor]]


class Bf16(AnyWrapper, Protocol):
    has_moe_layers: bool
    real_dp_process_group: list[Any]
    bf16_groups: list[list[Tensor]]
    bf16_groups_flat: list[Tensor]
    bf16_partitioned_groups: list[list[Tensor]]
    fp32_groups_flat_partition: list[Tensor]
    fp32_groups_gradients: list[list[Tensor]]
    fp32_groups_gradient_flat_partition: list[Tensor]
    nccl_start_alignment_factor: int
    allgather_bucket_size: int

    def update_lp_params(self) -> None: ...
    def clear_hp_grads(self) -> None: ...
    def clear_lp_grads(self, set_to_none: bool = False) -> None: ...
    def _link_all_hp_params(self) -> None: ...
    def _lazy_init_hp_params_optimizer_state(self) -> None: ...
    def _relink_hp_params_optimizer_state(self) -> None: ...


class Partitioned(AnyWrapper, Protocol):
    """What ZeRO-1, ZeRO-2 and ZeRO-3 have in common."""

    dtype: torch.dtype
    timers: Any
    loss_scale: float
    dp_process_group: Any
    model_parallel_group: Any
    model_parallel_rank: int
    averaged_gradients: dict[int, Any]
    ipg_buckets: dict[torch.dtype, Any]

    def get_param_id(self, param: Tensor) -> int: ...
    def _update_scale(self, has_overflow: bool = False) -> None: ...
    def reset_cpu_buffers(self) -> None: ...
    def independent_gradient_partition_epilogue(self) -> None: ...
    def complete_grad_norm_calculation_for_cpu_offload(self, params: list[Tensor]) -> Tensor: ...


class Stage12(Partitioned, Protocol):
    cpu_offload: bool
    overlap_comm: bool
    check_grad_overflow: bool
    compute_grad_norm: bool
    contiguous_gradients: bool
    use_separate_grad_accum: bool
    torch_autocast_enabled: bool
    communication_data_type: torch.dtype
    micro_step_id: int
    real_dp_process_group: list[Any]
    bit16_groups: list[list[Any]]
    bit16_groups_flat: list[Tensor]
    parallel_partitioned_bit16_groups: list[list[Tensor]]
    single_partition_of_fp32_groups: list[Tensor]
    params_in_partition: list[list[Tensor]]
    all_grad_tensors: dict[int, Any]
    nccl_start_alignment_factor: int
    allgather_bucket_size: int
    round_robin_bit16_groups: list[list[Any]]
    round_robin_bit16_offsets: list[list[int]]
    offloaded_states: set[Any]
    extra_large_param_to_reduce: dict[torch.dtype, Tensor]
    previous_reduced_grads: dict[Any, Any]
    params_already_reduced: list[bool]
    # These exist only with offload.
    _offload_accumulated_param_ids: set[int]
    _offload_partition_only_param_ids: set[int]
    _offload_unpublished_param_ids: set[int]
    grad_position: dict[int, Any]
    norm_for_param_grads: dict[int, Tensor]

    def reduce_independent_p_g_buckets_and_remove_grads(self, param: Tensor, i: int) -> None: ...
    def copy_grads_in_partition(self, param: Tensor, group_idx: int | None = None) -> None: ...
    def get_all_grad_tensors(self, tensor_list: list[Tensor], dtype: Any) -> list[Tensor]: ...
    def get_param_gradient_attribute(self, param: Tensor) -> Tensor | None: ...
    def set_norm_for_param_grad_in_gpu(self, param: Tensor) -> None: ...
    def free_grad_in_param_list(self, param_list: Iterable[Tensor]) -> None: ...
    def offload_states(self, include: Container[Any] | None, *args: Any, **kwargs: Any) -> None: ...
    def reload_states(self, *args: Any, **kwargs: Any) -> None: ...
    def _release_preflattened_grad_buffers(self, group_idx: int) -> None: ...
    def get_gradient_for_reduction(self, param: Tensor) -> Tensor | None: ...
    def update_lp_params(self) -> None: ...
    def process_gradients(self, param: Tensor, i: int) -> None: ...
    def reduce_gradients(self, pipeline_parallel: bool = False) -> None: ...
    def _release_ipg_buffers(self) -> None: ...
    def _get_groups_without_padding(self, groups_with_padding: list[Tensor]) -> list[Tensor]: ...
    def _link_all_hp_params(self) -> None: ...
    def _lazy_init_hp_params_optimizer_state(self) -> None: ...
    def _relink_hp_params_optimizer_state(self) -> None: ...


class Stage3(Partitioned, Protocol):
    offload_optimizer: bool
    swap_optimizer: bool
    params_in_nvme_and_cpu: bool
    parameter_offload: Any
    fp16_groups: list[list[Any]]
    fp16_partitioned_groups_flat: list[Tensor]
    fp32_partitioned_groups_flat: list[Tensor]
    sub_group_to_group_id: dict[int, int]
    grad_position: dict[int, Any]
    norm_for_param_grads: dict[int, Tensor]  # only with offload

    def initialize_ds_offload(self, *args: Any, **kwargs: Any) -> Any: ...
    def _gradient_averaging_world_size(self, params: list[Any], *args: Any) -> int: ...
    def _pre_step(self) -> None: ...
    def _post_step(self, timer_names: set[str]) -> None: ...
    def _partition_all_parameters(self) -> None: ...
    def _unflatten_partitioned_parameters(self, sub_group_id: int) -> None: ...
    def _loss_scale_update_and_overflow_cleanup(self) -> bool: ...
    def _constant_buffered_norm2(self, input: Tensor, *args: Any) -> Tensor: ...
    def _get_param_partition_group(self, param: Tensor) -> Any: ...
    def _autoep_expert_parallel_group(self, params: list[Tensor]) -> Any: ...
    def _grad_norm_counts_every_rank(self, params: list[Tensor], process_group: Any) -> bool: ...
    def set_full_hp_param(self, value: Tensor, param: Any, optim_state_key: Any = None) -> None: ...
    def set_local_hp_param(
        self, value: Tensor, param: Any, optim_state_key: Any = None
    ) -> None: ...
    def _get_fp32_opt_state_partition(
        self, param: Any, release_swap_buffers: bool, optim_state_key: str | None = None
    ) -> tuple[Tensor, int]: ...


class Gathering(Protocol):
    """What ZeRO-3 keeps as `parameter_offload`."""

    module: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...
    def get_param_coordinator(self) -> Any: ...
    def partition_all_parameters(self) -> None: ...
    def release_backward_leftovers(self) -> None: ...
    def pre_sub_module_forward_function(self, sub_module: Any) -> None: ...


if TYPE_CHECKING:
    StockPasses = Passes
    StockGathering = Gathering
    StockStage0Flat = Stage0Flat
    StockStage0PerTensor = Stage0PerTensor
    StockBf16 = Bf16
    StockStage12 = Stage12
    StockStage3 = Stage3
else:
    from deepspeed.runtime import base_optimizer, bf16_optimizer
    from deepspeed.runtime.fp16 import fused_optimizer, unfused_optimizer
    from deepspeed.runtime.zero import parameter_offload, stage3, stage_1_and_2

    StockPasses = base_optimizer.ZeROOptimizer
    StockGathering = parameter_offload.DeepSpeedZeRoOffload
    StockStage0Flat = fused_optimizer.FP16_Optimizer
    StockStage0PerTensor = unfused_optimizer.FP16_UnfusedOptimizer
    StockBf16 = bf16_optimizer.BF16_Optimizer
    StockStage12 = stage_1_and_2.DeepSpeedZeroOptimizer
    StockStage3 = stage3.DeepSpeedZeroOptimizer_Stage3
