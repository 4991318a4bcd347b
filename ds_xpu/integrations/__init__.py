"""Trainer, Accelerate and Lightning. The import hook reads this file at start: keep it light."""

# Module to watch -> "module:function" to call with it, once it has been imported.
AFTER_IMPORT: dict[str, str] = {
    "accelerate": "ds_xpu.integrations.host_ranks:prepare_accelerate",
    "transformers.trainer": "ds_xpu.integrations.host_ranks:prepare_trainer",
    "deepspeed.runtime.zero.utils": "ds_xpu.integrations.zero:accept_adamw",
}
