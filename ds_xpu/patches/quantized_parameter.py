"""`deepspeed.linear`'s frozen weights, which are quantized when they move to the device."""

from functools import wraps
from typing import Any

from ds_xpu.patches import Patch

_CLASS = "deepspeed.linear.quantization:QuantizedParameter"


def _xpu(self: Any, device: Any = None, non_blocking: bool = False) -> Any:
    name = f"xpu:{device}" if isinstance(device, int) else device
    return self.to("xpu" if name is None else name, non_blocking=non_blocking)


def _quantize_on_moving() -> None:
    from deepspeed.accelerator import get_accelerator
    from deepspeed.linear.quantization import QuantizedParameter

    if get_accelerator().device_name() == "xpu":
        QuantizedParameter.xpu = _xpu
        return
    move, quantize = QuantizedParameter.to, QuantizedParameter._ensure_quantized

    @wraps(move)
    def to(self: Any, *args: Any, **kwargs: Any) -> Any:
        moved = move(self, *args, **kwargs)
        quantize(moved, moved)
        return moved

    QuantizedParameter.to = to
    QuantizedParameter._ensure_quantized = lambda self, tensor: None


PATCH = Patch(
    name="quantized_parameter",
    reason=(
        "deepspeed.linear quantizes a weight in .cuda() but not in .xpu(), and on host devices "
        "before a checkpoint can be loaded into it."
    ),
    replaces=(
        f"{_CLASS}.to",
        f"{_CLASS}._ensure_quantized",
    ),
    apply=_quantize_on_moving,
)
