"""torch optimizers on ds_xpu's kernels."""

from ds_xpu.optim.adamw import AdamW
from ds_xpu.optim.adamw8bit import AdamW8bit

__all__ = ["AdamW", "AdamW8bit"]
