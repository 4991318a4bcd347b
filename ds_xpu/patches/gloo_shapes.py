"""gloo with XCCL's tolerance of shapes.

XCCL and NCCL look only at the number of elements when they gather into one tensor or scatter from
one. gloo cuts the large tensor along its first dimension and wants each piece in the small one's
shape, so it refuses a scalar into a vector, or a stack. Flat views suit it.
"""

from collections.abc import Callable
from typing import Any

from ds_xpu.activation import asked_for
from ds_xpu.patches import Patch

_METHODS = (
    "all_gather_single",
    "all_gather_single_coalesced",
    "reduce_scatter_single",
    "reduce_scatter_single_coalesced",
)


def accept_any_shape() -> None:
    """On the group's class, which every caller reaches, however it imported torch's functions."""
    from torch.distributed import ProcessGroup

    wrapped = {name: _flattening(getattr(ProcessGroup, name)) for name in _METHODS}
    for name, method in wrapped.items():
        setattr(ProcessGroup, name, method)


def _flattening(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(group: Any, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        coalesced = isinstance(outputs, list)
        if all(x.is_contiguous() for x in (outputs + inputs if coalesced else [outputs, inputs])):
            outputs, inputs = (
                [x.view(-1) for x in side] if coalesced else side.view(-1)
                for side in (outputs, inputs)
            )
        return method(group, outputs, inputs, *args, **kwargs)

    return call


def _unneeded() -> str | None:
    asked = asked_for()
    return None if asked and asked.kind == "host" else "only host devices use gloo"


PATCH = Patch(
    name="gloo_shapes",
    reason="gloo refuses shapes that XCCL gathers and scatters, such as a scalar into a vector.",
    replaces=tuple(f"torch.distributed:ProcessGroup.{name}" for name in _METHODS),
    apply=accept_any_shape,
    after="torch",
    unneeded=_unneeded,
)
