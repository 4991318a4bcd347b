"""The errors for CUDA that is not mapped: all of it without the switch, and a little with it."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist

from ds_xpu import settings
from ds_xpu.integrations.cuda import SWITCH
from ds_xpu.integrations.cuda.callers import is_users

_MEMORY_AND_LOAD = "Use torch.cuda.mem_get_info and get_device_name, which are mapped, or xpu-smi."
_SDPA = "Use torch.nn.functional.scaled_dot_product_attention."
_ALTERNATIVES = {
    "apex": "Use torch.autocast, torch.nn.LayerNorm and DeepSpeed's FusedAdam.",
    "transformer_engine": "Use torch.nn's layers in bf16.",
    "cupy": "Use torch's own operators.",
    **dict.fromkeys(("pynvml", "nvidia_smi", "py3nvml"), _MEMORY_AND_LOAD),
    **dict.fromkeys(("flash_attn", "xformers"), _SDPA),
}


class _NvidiaOnly:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        # Asking whether a module exists is no import.
        frame: Any = sys._getframe(2) if name in _ALTERNATIVES else None
        if frame is None or frame.f_code.co_name != "_find_and_load_unlocked":
            return
        while frame.f_back and "importlib" in frame.f_code.co_filename:
            frame = frame.f_back
        if is_users(frame.f_globals):
            problem = f"{name} needs an NVIDIA GPU, and {SWITCH} cannot map it."
            raise ModuleNotFoundError(f"{problem} {_ALTERNATIVES[name]}", name=name)


def refuse_nvidias_modules() -> None:
    sys.meta_path.insert(0, _NvidiaOnly())


def refuse_extensions() -> None:
    from torch.utils import cpp_extension

    alternative = "Use the script's plain torch path, a Triton kernel, or a SyclExtension."
    cpp_extension._join_cuda_home = _explaining(
        cpp_extension._join_cuda_home, f"CUDA source cannot be built for an XPU. {alternative}"
    )


def name_the_switch() -> None:
    message = (
        f"The script asks for CUDA, and this machine has XPUs. Set {SWITCH}=1 to run it unchanged, "
        'or write "xpu" for "cuda" and "xccl" for "nccl".'
    )
    if settings.flag(SWITCH):
        message = f"{SWITCH} cannot map this call. Leave it out, or use torch.xpu's nearest one."
    cuda: Any = torch.cuda
    start = _explaining(cuda._lazy_init, message, asks_by_name=True)
    for module in (cuda, cuda.memory, cuda.random):
        module._lazy_init = start
    cuda.set_device = _explaining(cuda.set_device, message, asks_by_name=True)
    for kind in (cuda.Stream, cuda.Event):
        kind.__new__ = staticmethod(_explaining(kind.__new__, message, asks_by_name=True))
    torch.serialization._validate_device = _explaining(
        torch.serialization._validate_device, message, when="CUDA"
    )
    join = _explaining(dist.init_process_group, message, when="NCCL")
    dist.init_process_group = dist.distributed_c10d.init_process_group = join


def _explaining(
    function: Callable[..., Any], message: str, when: str = "", asks_by_name: bool = False
) -> Any:
    """The error keeps its type, since libraries try CUDA and catch it."""

    @wraps(function)
    def explained(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except (AssertionError, AttributeError, OSError, RuntimeError, ValueError) as error:
            if when not in str(error) or not torch.xpu.is_available():
                raise
            advice = (asks_by_name and _for_a_library()) or message
            raise type(error)(f"{str(error).rstrip('.')}. {advice}") from None

    return explained


def _for_a_library() -> str | None:
    """The switch maps nothing for a library that knows XPUs, so advising it would not help."""
    frame: Any = sys._getframe(2)
    while frame and _package_of(frame) in ("torch", "ds_xpu"):
        frame = frame.f_back
    if frame is None or is_users(frame.f_globals):
        return None
    package, place = _package_of(frame), f"{frame.f_code.co_filename}:{frame.f_lineno}"
    return (
        f"This machine has XPUs, and {package} asks for CUDA at {place}. If your script or config "
        f'gave it "cuda", write "xpu". Otherwise this feature of {package} needs an NVIDIA GPU.'
    )


def _package_of(frame: Any) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
