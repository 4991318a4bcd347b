"""Changes to other projects' internals, where they offer no hook.

Every `Patch` in a module or package of this folder is found by itself. These modules load before
torch does, so they import torch and DeepSpeed only inside their functions.
"""

from ds_xpu.patches.frame.patch import TESTED_DEEPSPEED, Patch, swapped

__all__ = ["TESTED_DEEPSPEED", "Patch", "swapped"]
