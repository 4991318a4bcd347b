"""The rest of torch that takes CUDA's name: autocast, loading, process groups and the profiler."""

import re
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist

from ds_xpu.integrations.cuda.callers import joined_as, note, user_asks
from ds_xpu.integrations.cuda.devices import taking_devices, to_xpu
from ds_xpu.integrations.data_parallel import DataParallel


def install() -> None:
    _map_precision()
    _map_process_groups()
    _map_profiler()
    _map_default_type()
    for method in ("scatter", "replicate", "parallel_apply", "gather", "_device"):
        setattr(torch.nn.DataParallel, method, getattr(DataParallel, method))
    # Before torch's own entry for CUDA, whose priority is 20.
    torch.serialization.register_package(19, lambda storage: None, _restore)
    torch.get_device_module = taking_devices(torch.get_device_module, position=0)
    torch.random.fork_rng = taking_devices(torch.random.fork_rng)


def _restore(storage: Any, location: str) -> Any:
    """For `map_location`, and for files that were saved on CUDA."""
    mapped = to_xpu(location)
    return (
        None
        if mapped == location
        else torch.serialization.default_restore_location(storage, mapped)
    )


def _map_default_type() -> None:
    stock = torch.set_default_tensor_type

    def set_default_tensor_type(t: Any, /) -> None:
        is_named = isinstance(t, str) and t.startswith("torch.cuda.")
        kind = getattr(torch.cuda, t.removeprefix("torch.cuda.")) if is_named else t
        if getattr(kind, "is_cuda", False):
            note("the default tensor type")
            torch.set_default_dtype(kind.dtype)
            torch.set_default_device("xpu")
        else:
            stock(kind)
            torch.set_default_device(None)

    torch.set_default_tensor_type = set_default_tensor_type


def _map_precision() -> None:
    kinds: list[Any] = [torch.autocast, torch.amp.GradScaler]
    scaler = kinds[1].__init__
    scaler.__defaults__ = tuple("xpu" if each == "cuda" else each for each in scaler.__defaults__)
    for kind in kinds:
        kind.__init__ = taking_devices(kind.__init__, position=1)
    for name in ("custom_fwd", "custom_bwd"):
        setattr(torch.amp, name, taking_devices(getattr(torch.amp, name)))
    for name in ("get_autocast_dtype", "set_autocast_dtype", "set_autocast_enabled"):
        setattr(torch, name, taking_devices(getattr(torch, name), position=0))
    is_enabled = taking_devices(torch.is_autocast_enabled, position=0)

    # With no argument, these two speak of CUDA.
    def is_autocast_enabled(*args: Any, **kwargs: Any) -> bool:
        return (
            is_enabled("xpu")
            if not (args or kwargs) and user_asks()
            else is_enabled(*args, **kwargs)
        )

    torch.is_autocast_enabled = is_autocast_enabled
    torch.get_autocast_gpu_dtype = lambda: torch.get_autocast_dtype("xpu")


def to_xccl(backend: Any) -> Any:
    """Also in the form "cpu:gloo,cuda:nccl"."""
    if not isinstance(backend, str) or "nccl" not in backend.lower():
        return backend
    note("nccl")
    return re.sub(r"\bcuda:", "xpu:", backend.lower()).replace("nccl", "xccl")


def _taking_backend(function: Callable[..., Any], position: int) -> Callable[..., Any]:
    @wraps(function)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        args = tuple(to_xccl(each) if at == position else each for at, each in enumerate(args))
        if "backend" in kwargs:
            kwargs["backend"] = to_xccl(kwargs["backend"])
        return function(*args, **kwargs)

    return mapped


def _map_process_groups() -> None:
    from torch.distributed import device_mesh

    stock_backend, stock_has_nccl = dist.get_backend, dist.is_nccl_available

    join = _taking_backend(dist.init_process_group, 0)

    @wraps(join)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        join(*args, **kwargs)
        joined_as.append(dist.get_rank())

    def get_backend(group: Any = None) -> str:
        real = stock_backend(group)
        return real.replace("xccl", "nccl").replace("xpu:", "cuda:") if user_asks() else real

    replacements = {
        "init_process_group": init_process_group,
        "new_group": _taking_backend(dist.new_group, 2),
        "get_backend": get_backend,
        "is_nccl_available": lambda: dist.is_xccl_available() if user_asks() else stock_has_nccl(),
    }
    for module in (dist, dist.distributed_c10d):
        vars(module).update(replacements)
    mesh: Any = device_mesh.DeviceMesh
    mesh.__init__ = taking_devices(mesh.__init__, position=1)


def _map_profiler() -> None:
    profile: Any = torch.profiler.profile
    stock, activity = profile.__init__, torch.profiler.ProfilerActivity

    @wraps(stock)
    def init(self: Any, *, activities: Any = None, **kwargs: Any) -> None:
        activities = activities and list(activities)
        if activities and activity.CUDA in activities:
            note("the profiler's activity")
            activities[activities.index(activity.CUDA)] = activity.XPU
        stock(self, activities=activities, **kwargs)

    profile.__init__ = init
