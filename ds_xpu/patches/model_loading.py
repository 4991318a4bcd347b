"""Two things that Transformers does as it loads a model, and that can fail on an XPU."""

import sys
from functools import partial, wraps
from typing import Any

from ds_xpu.hardware import cards
from ds_xpu.launch.rank import tell
from ds_xpu.patches import Patch, came_later

_MODULE = "transformers.modeling_utils"


def _wrap_warmup() -> None:
    import torch

    module: Any = sys.modules[_MODULE]
    stock = module.caching_allocator_warmup

    def is_capped(place: Any) -> bool:
        if place == "disk" or (device := torch.device(place)).type != "xpu":
            return False
        card = cards.by_id(torch.xpu.get_device_properties(device).device_id)
        return card is None or card.family.allocation_cap is not None

    @wraps(stock)
    def warm_up(model: Any, device_map: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if not any(map(is_capped, set(device_map.values()))):
            stock(model, device_map, *args, **kwargs)

    module.caching_allocator_warmup = warm_up


def _wrap_kernelize() -> None:
    module: Any = sys.modules[_MODULE]
    stock = module.kernelize

    @wraps(stock)
    def kernelize(model: Any, *args: Any, **kwargs: Any) -> None:
        try:
            stock(model, *args, **kwargs)
        except Exception as error:  # the Hub's client and `kernels` have many types of their own
            if model.kernel_config or kwargs.get("kernel_config"):  # the script chose these
                raise
            model.reset_kernels()  # some layers may have theirs already
            reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            tell(f"the Hub's kernels cannot be had ({reason}), so torch's ops run.", once=True)

    module.kernelize = kernelize


WARMUP = Patch(
    name="allocator_warmup",
    reason="Transformers allocates a whole model at once, which Arc A-series cannot do.",
    replaces=(f"{_MODULE}:caching_allocator_warmup",),
    apply=_wrap_warmup,
    after=_MODULE,
)
HUB_KERNELS = Patch(
    name="hub_kernels",
    reason="Transformers asks the Hub for XPU kernels, and dies on a node without a network.",
    replaces=(f"{_MODULE}:kernelize",),
    apply=_wrap_kernelize,
    after=_MODULE,
    unneeded=partial(came_later, _MODULE, "kernelize"),
)
