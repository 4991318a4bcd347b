"""torch's GradScaler on a card without fp64, as Arc A-series is."""

from functools import wraps
from typing import Any

from ds_xpu.patches import Patch


def _keep_to_fp32() -> None:
    import torch

    scaler: Any = torch.amp.GradScaler
    stock_start, stock_update = scaler._lazy_init_scale_growth_tracker, torch._amp_update_scale_

    def lacks_fp64(tensor: Any) -> bool:
        return tensor.is_xpu and not torch.xpu.get_device_properties(tensor.device).has_fp64

    @wraps(stock_start)
    def start(self: Any, *args: Any) -> None:
        stock_start(self, *args)
        if lacks_fp64(self._scale):  # it takes the scale's reciprocal in fp64
            self._scale.double = self._scale.float

    def update(scale: Any, tracker: Any, found_inf: Any, *settings: Any) -> Any:
        if not lacks_fp64(scale):
            return stock_update(scale, tracker, found_inf, *settings)
        on_host = scale.cpu(), tracker.cpu()
        stock_update(*on_host, found_inf.cpu(), *settings)
        tracker.copy_(on_host[1])
        return scale.copy_(on_host[0])

    scaler._lazy_init_scale_growth_tracker, torch._amp_update_scale_ = start, update  # type: ignore[assignment]


PATCH = Patch(
    name="grad_scaler",
    reason="GradScaler computes its scale in fp64, which Arc A-series lacks.",
    replaces=("torch.amp:GradScaler._lazy_init_scale_growth_tracker", "torch:_amp_update_scale_"),
    apply=_keep_to_fp32,
    after="torch",
)
