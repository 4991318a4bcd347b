"""The code of DeepSpeed's that AdamW8bit was fitted to."""

_ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine."
_ZERO12 = "deepspeed.runtime.zero.stage_1_and_2:DeepSpeedZeroOptimizer."
_ZERO3 = "deepspeed.runtime.zero.stage3:DeepSpeedZeroOptimizer_Stage3."
_BF16 = "deepspeed.runtime.bf16_optimizer:BF16_Optimizer."
_FRAGMENT = "deepspeed.utils.tensor_fragment:"
_BASE = "deepspeed.runtime.base_optimizer:ZeROOptimizer."

REPLACES = {
    f"{_ENGINE}_is_supported_optimizer": "d013d56df7eb",
    f"{_ENGINE}_configure_basic_optimizer": "df7029176db4",
    f"{_ENGINE}_do_optimizer_sanity_check": "83a6a7648fd6",
    f"{_ENGINE}_configure_optimizer": "ecbcf65a79d6",
    f"{_ZERO12}load_state_dict": "79b651c77963",
    f"{_ZERO12}_link_all_hp_params": "2c55fc429fc2",
    f"{_BF16}load_state_dict": "51ddc2cd1a1d",
    f"{_BF16}_link_all_hp_params": "02b46c55815b",
    f"{_ZERO3}load_state_dict": "96b90055565c",
    f"{_ZERO3}get_full_hp_param": "b6c1db18166b",
    f"{_ZERO3}set_full_hp_param": "e44ebec5be59",
    f"{_ZERO3}get_local_fp32_param": "3682aba29e99",
    f"{_ZERO3}set_local_hp_param": "a62b94cca0ab",
    f"{_ZERO3}_get_fp32_opt_state_partition": "1102630c73bc",
    f"{_FRAGMENT}get_full_hp_param": "8e31474def49",
    f"{_FRAGMENT}set_full_hp_param": "b577c4a20dcc",
}
RELIES_ON = {
    f"{_BASE}_configure_master_weights": "f952263459a0",
    f"{_BASE}load_hp_checkpoint_state_from_checkpoint_dir": "acaad5c395f6 46bb888f5536",
    f"{_ZERO12}_relink_hp_params_optimizer_state": "d666ea8a8738",
    f"{_ZERO3}load_hp_checkpoint_state_from_checkpoint_dir_stage3": "37531014d583 f969c9601822",
    f"{_FRAGMENT}tensor_fragment": "d4c58ad694ee",
}
