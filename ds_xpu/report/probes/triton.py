"""See what Triton lacks or, given a device, have torch.compile make a function for it."""

from collections.abc import Iterator

from ds_xpu.commands.child import Facts
from ds_xpu.triton_support import first_lack


def run(device_name: str | None = None) -> Iterator[Facts]:
    if device_name is None:
        yield {"step": "trying Triton's compiler and headers"}
        yield {"lack": first_lack()}
        return

    yield {"step": "compiling a function with torch.compile"}
    import torch

    # A cached result would hide a compiler that has since broken.
    torch.compiler.config.force_disable_caches = True

    def function(rows: torch.Tensor) -> torch.Tensor:
        return (2 * rows + 1).relu().sum(1)

    rows = torch.arange(64.0 * 100).reshape(64, 100) % 7 - 3
    compiled = torch.compile(function, fullgraph=True)(rows.to(device_name))
    yield {"right": torch.equal(compiled.cpu(), function(rows))}
