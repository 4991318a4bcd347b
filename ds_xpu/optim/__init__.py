"""torch optimizers on ds_xpu's kernels."""

from ds_xpu.optim.adamw import AdamW

__all__ = ["AdamW"]
