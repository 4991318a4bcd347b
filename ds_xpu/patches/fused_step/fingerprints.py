"""The code of DeepSpeed's that the fused step was written for."""

_ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine."
_ZERO12 = "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer."
_ZERO3 = "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3."
_BF16 = "deepspeed.runtime.bf16_optimizer:BF16_Optimizer."
_FP16 = "deepspeed.runtime.fp16.fused_optimizer:FP16_Optimizer."
_UNFUSED = "deepspeed.runtime.fp16.unfused_optimizer:FP16_UnfusedOptimizer."
_UTILS = "deepspeed.runtime.utils:"
_OPS = "deepspeed.ops."

REPLACES = {
    f"{_ENGINE}_configure_optimizer": "ecbcf65a79d6",
    f"{_ZERO12}step": "3461bfe5712e",
    f"{_ZERO12}set_norm_for_param_grad_in_gpu": "dc8b1b518795",
    f"{_ZERO12}complete_grad_norm_calculation_for_cpu_offload": "d7fb0876c06f",
    f"{_ZERO12}copy_grads_in_partition": "8ce20433bded",
    f"{_ZERO12}get_all_grad_tensors": "457e0d481451",
    f"{_ZERO12}reduce_independent_p_g_buckets_and_remove_grads": "4da803b66d8b",
    f"{_ZERO12}independent_gradient_partition_epilogue": "3fdd2ff19ba0",
    f"{_ZERO12}_get_groups_without_padding": "d19d8d675adb",
    f"{_ZERO12}_link_all_hp_params": "2c55fc429fc2",
    f"{_ZERO12}offload_states": "bfe3daa9e7f5 3df89f59624b",
    f"{_ZERO12}reload_states": "ec6e6e640a3f",
    f"{_ZERO3}step": "ba7c775c5089",
    f"{_ZERO3}_partition_all_parameters": "092026c7fbc3",
    f"{_ZERO3}check_overflow": "0fcfbd013cde",
    f"{_ZERO3}_get_norm_groups": "b66711319c95",
    f"{_ZERO3}_prepare_fp32_grad_for_sub_group": "a85d9c1bbdd8",
    f"{_ZERO3}unscale_and_clip_grads": "f53396bf7ec0",
    f"{_ZERO3}_optimizer_step": "6a2a67116da0",
    f"{_ZERO3}_reassign_or_swap_out_partitioned_parameters": "d90b775666b1",
    f"{_ZERO3}_constant_buffered_norm2": "08e0a63ae412",
    f"{_ZERO3}complete_grad_norm_calculation_for_cpu_offload": "90459cfff47b",
    f"{_BF16}step": "18ed71091261",
    f"{_FP16}step": "5d46aa46bb3c",
    f"{_UNFUSED}step": "e5e331fd7d98 b1fd075fe368",
}
RELIES_ON = {
    f"{_ZERO12}scaled_global_norm": "dccb968f0030",
    f"{_ZERO12}get_grad_norm_direct": "b29a96ef38ad",
    f"{_ZERO12}has_overflow": "7b515cea0225",
    f"{_ZERO12}unscale_and_clip_grads": "a755bd9b3617",
    f"{_ZERO12}_optimizer_step": "11f93de9db2a",
    f"{_ZERO12}get_flat_partition": "678d16d3134a",
    f"{_ZERO12}_get_flat_partition_unpadded": "e32456d8bf6a",
    f"{_ZERO12}_build_compact_grad_partition_buffer": "00fe5e0653c6",
    f"{_ZERO12}reduce_ipg_grads": "04a3bbbe7c40",
    f"{_ZERO12}setup_buckets": "125d4b37816b",
    f"{_ZERO12}_relink_hp_params_optimizer_state": "d666ea8a8738",
    f"{_ZERO3}_post_step": "e2b0d7cfabd7",
    f"{_ZERO3}get_grad_norm_direct": "755bbeed6a7a",
    f"{_ZERO3}has_overflow": "69978961e99d 437010534696",
    f"{_ZERO3}_combined_grad_scale": "68bbb51f69af",
    f"{_ZERO3}_prepare_sub_group": "993a1b8fd6c8",
    f"{_ZERO3}_overflow_check_and_loss_scale_update": "8d67603e9905",
    f"{_ZERO3}_local_grad_norm_squared": "65ca67e898d1",
    f"{_ZERO3}_offload_grad_partition_at_boundary": "e374eca213da",
    "deepspeed.runtime.zero.partition_parameters:Init._partition_param": "b8c527ec8187",
    f"{_BF16}get_grads_for_norm": "44064341e946",
    f"{_BF16}update_lp_params": "c479e97d0457",
    f"{_FP16}unscale_and_clip_grads": "8358e94b6899",
    f"{_FP16}_require_avoid_recompute_norm": "d530c09f8909",
    f"{_UNFUSED}unscale_and_clip_grads": "72ae4b7e0c31",
    f"{_UTILS}combine_grad_norm_groups": "8d6bead32495",
    f"{_UTILS}get_global_norm_of_tensors": "f329c78248e5",
    f"{_UTILS}get_norm_with_moe_layers": "72e56d5dc1d2",
    f"{_UTILS}clip_tensors_by_global_norm": "e529b97e2902",
    f"{_OPS}adam.fused_adam:FusedAdam.step": "e0e394ead37b",
    f"{_OPS}lion.fused_lion:FusedLion.step": "f6ec9aece386",
}
