"""`torch.cuda` and the other modules that speak of CUDA, as the user's code sees them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.cuda.nccl

from ds_xpu.hardware.devices import default_stream
from ds_xpu.integrations.cuda.callers import note, user_asks

# Scripts ask in order to choose bf16 and fused attention, which came with this generation.
_CAPABILITY = (8, 0)
_CUDA_VERSION, _NCCL_VERSION = "12.8", (2, 27, 0)
# What torch.xpu has under the same name, but must not stand in for torch.cuda's.
_KEPT = ("torch", "memory", "random", "streams", "graphs", "default_generators")


class _Properties:
    def __init__(self, device: Any = None) -> None:
        self._real = torch.xpu.get_device_properties(device)
        self.major, self.minor = _CAPABILITY

    def __getattr__(self, name: str) -> Any:
        return getattr(
            self._real, "gpu_subslice_count" if name == "multi_processor_count" else name
        )

    def __repr__(self) -> str:
        return repr(self._real)


class _LegacyType(type):
    """As `torch.cuda.FloatTensor`."""

    is_cuda = True
    dtype: torch.dtype

    def __call__(cls, *args: Any, device: Any = None) -> Any:
        return getattr(torch, cls.__name__)(*args).xpu(device)

    def __instancecheck__(cls, value: Any) -> bool:
        return torch.is_tensor(value) and value.is_xpu and value.dtype == cls.dtype


def _memory_summary(device: Any = None, abbreviated: bool = False) -> str:
    stats = torch.xpu.memory_stats(device)
    return "\n".join(f"{name}: {value:,}" for name, value in stats.items() if ".all." in name)


def _memory_stats(device: Any = None) -> dict[str, Any]:
    return {"num_alloc_retries": 0, "num_ooms": 0} | torch.xpu.memory_stats(device)


class _Event(torch.xpu.Event):
    def __new__(cls, enable_timing: bool = False, *_only_cudas: Any, **_by_name: Any) -> Any:
        return torch.xpu.Event(enable_timing=enable_timing)


class _Generators(Sequence[Any]):
    """torch.xpu makes its own only when it starts."""

    def __getitem__(self, index: Any) -> Any:
        torch.xpu.init()
        return torch.xpu.default_generators[index]

    def __len__(self) -> int:
        return torch.xpu.device_count()


def _nothing(*_args: Any, **_kwargs: Any) -> None:
    """For what only NVIDIA's own tools would see."""


@contextmanager
def _no_range(*_args: Any, **_kwargs: Any) -> Iterator[None]:
    yield


def _stand_ins() -> dict[str, Any]:
    xpu = torch.xpu
    same = {name: getattr(xpu, name) for name in dir(xpu) if name[0] != "_" and name not in _KEPT}
    types = ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool")
    legacy = {
        name: _LegacyType(name, (), {"dtype": getattr(torch, name).dtype})
        for name in (f"{each}Tensor" for each in types)
    }
    marks = ("range_push", "range_pop", "range_start", "range_end", "mark")
    snapshots = ("_record_memory_history", "_snapshot", "_dump_snapshot")
    other = {
        "get_device_capability": lambda device=None: _CAPABILITY,
        "get_device_properties": _Properties,
        "memory_summary": _memory_summary,
        "memory_stats": _memory_stats,
        **{name: getattr(xpu.memory, name) for name in snapshots if hasattr(xpu.memory, name)},
        "Event": _Event,
        "default_stream": default_stream,
        "default_generators": _Generators(),
        "memory_cached": xpu.memory_reserved,
        "max_memory_cached": xpu.max_memory_reserved,
        "reset_max_memory_allocated": xpu.reset_peak_memory_stats,
        "reset_max_memory_cached": xpu.reset_peak_memory_stats,
        "CUDAGraph": getattr(xpu, "XPUGraph", torch.cuda.CUDAGraph),
        "ipc_collect": _nothing,
        "nvtx": SimpleNamespace(range=_no_range, **dict.fromkeys(marks, _nothing)),
    }
    return same | legacy | other


STAND_INS = _stand_ins()


def _answer(module: ModuleType, answers: dict[str, Any]) -> None:
    stock: Any = type(module)

    class Mapped(stock):
        def __getattribute__(self, name: str) -> Any:
            if name in answers and user_asks():
                note(f"{self.__name__}.{name}")
                return answers[name]
            return super().__getattribute__(name)

    module.__class__ = Mapped


def install() -> None:
    cuda = torch.cuda
    for module in (cuda, cuda.memory, cuda.random, cuda.streams):
        _answer(module, STAND_INS)
    # Scripts turn bf16 and autocast off, and say nothing, where these are missing or old.
    _answer(torch.version, {"cuda": _CUDA_VERSION})
    _answer(cuda.nccl, {"version": lambda: _NCCL_VERSION})
    _answer(torch.backends.cuda, {"is_built": torch.xpu.is_available})
    _answer(torch.backends.cudnn, {"is_available": torch.xpu.is_available})
