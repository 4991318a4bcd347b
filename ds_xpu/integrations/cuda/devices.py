"""Devices in every spelling: `torch.device`, a tensor's methods, factories and generators."""

import re
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor

from ds_xpu.integrations.cuda import c_types
from ds_xpu.integrations.cuda.callers import note, user_asks

_CUDA = re.compile(r"cuda(:\d+)?")
_DEVICE_KEYS = ("device", "device_type", "type")
_FACTORIES = (
    *("tensor", "as_tensor", "asarray", "scalar_tensor", "from_dlpack", "normal", "eye"),
    *("empty", "empty_strided", "empty_permuted", "zeros", "ones", "full"),
    *("rand", "randn", "randint", "randperm", "arange", "range", "linspace", "logspace"),
    *(f"{name}_like" for name in ("empty", "zeros", "ones", "full", "rand", "randn", "randint")),
    *(f"{name}_window" for name in ("bartlett", "blackman", "hamming", "hann", "kaiser")),
    *(f"sparse_{name}_tensor" for name in ("coo", "compressed", "csr", "csc", "bsr", "bsc")),
    *("tril_indices", "triu_indices"),
)
_METHODS = ("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full", "new_tensor")

_real_type: Callable[[Any], str] = vars(torch.device)["type"].__get__
_real_text: Callable[[Any], str] = torch.device.__str__


def to_xpu(value: Any) -> Any:
    """For an argument that may be a device. Any other value is returned as it is."""
    # torch's C code makes devices too, as for `Module.to`.
    is_cuda = type(value) is torch.device and _real_type(value) == "cuda"
    text = _real_text(value) if is_cuda else value
    if not (isinstance(text, str) and _CUDA.fullmatch(text)):
        return value
    note("devices")
    return torch.device("xpu" + text[4:]) if is_cuda else "xpu" + text[4:]


def taking_devices(function: Callable[..., Any], position: int | None = None) -> Any:
    """`function`, with the device mapped where it is named or at `position`."""

    @wraps(function)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        if position is not None and len(args) > position:
            args = (*args[:position], to_xpu(args[position]), *args[position + 1 :])
        for key in _DEVICE_KEYS if kwargs else ():
            if key in kwargs:
                kwargs[key] = to_xpu(kwargs[key])
        return function(*args, **kwargs)

    return mapped


def install() -> None:
    _map_factories()
    _map_tensors()
    for kind in (torch.device, torch.Generator, torch.Stream, torch.Event):
        _map_constructor(kind)
    _answer_for_devices()


def _map_factories() -> None:
    from torch.jit._builtins import _find_builtin, _register_builtin
    from torch.utils._device import _device_constructors

    _device_constructors()  # `with torch.device(...)` keeps this set, which must be of torch's own
    places = [(torch, name) for name in _FACTORIES]
    places += [(torch.fft, "fftfreq"), (torch.fft, "rfftfreq"), (torch.nested, "nested_tensor")]
    for owner, name in places:
        stock = getattr(owner, name)
        setattr(owner, name, mapped := taking_devices(stock))
        mapped.__module__, mapped.__qualname__ = owner.__name__, name  # so that it can be pickled
        if operator := _find_builtin(stock):
            _register_builtin(mapped, operator)  # for TorchScript


def _map_tensors() -> None:
    tensor: Any = Tensor
    for name in _METHODS:
        setattr(tensor, name, taking_devices(getattr(tensor, name)))
    for name in ("to", "pin_memory", "is_pinned"):
        setattr(tensor, name, taking_devices(getattr(tensor, name), position=1))
    stock_type, stock_is_cuda = tensor.type, tensor.is_cuda.__get__

    def cuda(self: Tensor, device: Any = None, *args: Any, **kwargs: Any) -> Tensor:
        note("Tensor.cuda")
        return self.xpu(to_xpu(device), *args, **kwargs)

    def legacy_type(self: Tensor, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        if dtype is None:
            name = stock_type(self)
            return name.replace(".xpu.", ".cuda.") if user_asks() else name
        if isinstance(dtype, str) and dtype.startswith("torch.cuda."):
            dtype = getattr(torch.cuda, dtype.removeprefix("torch.cuda."))
        if getattr(dtype, "is_cuda", False):
            return self.to("xpu", dtype.dtype)
        return stock_type(self, dtype, *args, **kwargs)

    tensor.cuda, tensor.type = cuda, legacy_type
    tensor.is_cuda = property(lambda self: self.is_xpu if user_asks() else stock_is_cuda(self))


def _map_constructor(kind: Any) -> None:
    stock = c_types.constructor(kind)
    c_types.unlock(kind)

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        named = {key: to_xpu(value) for key, value in kwargs.items()}
        return stock(cls, tuple(map(to_xpu, args)), named)

    kind.__new__ = staticmethod(new)


def _answer_for_devices() -> None:
    def device_type(self: torch.device) -> str:
        real = _real_type(self)
        return "cuda" if real == "xpu" and user_asks() else real

    def text(self: torch.device) -> str:
        real = _real_text(self)
        return real.replace("xpu", "cuda") if user_asks() else real

    device: Any = torch.device
    device.type, device.__str__ = property(device_type), text
