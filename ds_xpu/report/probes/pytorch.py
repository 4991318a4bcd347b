"""Import torch, list its devices and compute on each."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ds_xpu.commands.child import Facts

if TYPE_CHECKING:
    import torch


def run(host_mode: bool) -> Iterator[Facts]:
    yield {"step": "import torch"}
    import torch

    yield {
        "version": str(torch.__version__),
        "xpu_build": hasattr(torch, "xpu") and torch.xpu._is_compiled(),
        "xccl": getattr(torch.distributed, "is_xccl_available", bool)(),
        "step": "listing torch's devices",
    }
    names = ["cpu"]
    if not host_mode:
        count = 0
        if hasattr(torch, "xpu") and torch.xpu.is_available():
            # Until then the count comes from Sysman, which ignores ONEAPI_DEVICE_SELECTOR.
            torch.xpu.init()
            count = torch.xpu.device_count()
        yield {"devices": [_describe(index) for index in range(count)]}
        names = [f"xpu:{index}" for index in range(count)]
    for name in names:
        yield from _compute(name)
    yield {"computed_on": names}


def _describe(index: int) -> Facts:
    import torch

    properties = torch.xpu.get_device_properties(index)
    return {"name": properties.name, "memory": properties.total_memory, "fp64": properties.has_fp64}


def _compute(device: str) -> Iterator[Facts]:
    """Separate steps, since each takes another library. Small whole numbers make them exact."""
    import torch

    values = torch.arange(64 * 64).reshape(64, 64) % 7 - 3
    yield {"step": f"a copy to {device}"}
    matrix = values.float().to(device).requires_grad_()
    _expect(matrix, values)
    yield {"step": f"an addition on {device}"}
    _expect(matrix + 1, values + 1)
    yield {"step": f"a matmul on {device}"}
    product = matrix @ matrix
    _expect(product, values @ values)
    yield {"step": f"a backward pass on {device}"}
    (gradient,) = torch.autograd.grad(product.sum(), matrix)
    _expect(gradient, values.sum(1)[None, :] + values.sum(0)[:, None])


def _expect(result: "torch.Tensor", expected: "torch.Tensor") -> None:
    if wrong := int((result.detach().cpu() != expected).sum()):
        raise ArithmeticError(f"{wrong} of {expected.numel()} values are wrong")
