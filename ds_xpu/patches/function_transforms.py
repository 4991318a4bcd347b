"""`torch.func.grad` and its kin inside a model whose weights ZeRO-3 gathers."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from ds_xpu.patches import Patch


def _lift_our_hooks() -> None:
    from torch.autograd import graph

    stock = graph.disable_saved_tensors_hooks

    @contextmanager
    def disable_saved_tensors_hooks(error_message: str) -> Iterator[None]:
        ours = sys.modules.get("ds_xpu.zero.gathering.saved_weights")
        with ours.without_hooks() if ours else nullcontext(), stock(error_message):
            yield

    graph.disable_saved_tensors_hooks = disable_saved_tensors_hooks


PATCH = Patch(
    name="function_transforms",
    reason="torch.func refuses to run under the saved-tensor hooks that ZeRO-3 needs.",
    replaces=("torch.autograd.graph:disable_saved_tensors_hooks",),
    apply=_lift_our_hooks,
    after="torch",  # before its compiler, which knows that function by its identity
)
