"""TRL and bitsandbytes take an installed Triton for a working one. Both have torch's ops too."""

import sys
from functools import partial, wraps
from importlib.util import find_spec
from typing import Any

from ds_xpu.launch.triton_check import triton_works
from ds_xpu.patches import Patch, came_later


def _ask_first(module: str, name: str) -> None:
    """The function says whether Triton serves its first argument, a device or a tensor."""
    stock = getattr(sys.modules[module], name)

    @wraps(stock)
    def serves(first: Any, *args: Any, **kwargs: Any) -> bool:
        is_xpu = getattr(first, "device", first).type == "xpu"
        return stock(first, *args, **kwargs) and (not is_xpu or triton_works())

    setattr(sys.modules[module], name, serves)


def _tell_bitsandbytes() -> None:
    import torch

    module: Any = sys.modules["bitsandbytes.backends.utils"]
    if module.triton_available and torch.xpu.is_available():
        module.triton_available = triton_works()


def _patch(name: str, module: str, attribute: str, apply: Any = None) -> Patch:
    return Patch(
        name=name,
        reason="Without python3-dev or libze-dev, Triton's first kernel dies in a compiler error.",
        replaces=(f"{module}:{attribute}",),
        apply=apply or partial(_ask_first, module, attribute),
        after=module,
        unneeded=lambda: (
            came_later(module, attribute) if find_spec("triton") else "Triton is not installed"
        ),
    )


TRL_LOSS = _patch("triton_trl_loss", "trl.kernels.chunked_logprob", "_use_triton")
TRL_SOFTMAX = _patch("triton_trl_softmax", "trl.trainer.utils", "_supports_trl_loss_kernel")
BITSANDBYTES = _patch(
    "triton_bitsandbytes", "bitsandbytes.backends.utils", "triton_available", _tell_bitsandbytes
)
