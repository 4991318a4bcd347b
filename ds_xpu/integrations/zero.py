"""ds_xpu's AdamW as ZeRO's client optimizer."""

from types import ModuleType

from ds_xpu.optim import AdamW


def accept_adamw(zero_utils: ModuleType) -> None:
    """ZeRO refuses a class that is not on this list, unless its config allows untested ones."""
    zero_utils.ZERO_SUPPORTED_OPTIMIZERS.append(AdamW)
