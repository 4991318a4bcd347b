"""Keeps ZeRO-3's saved-tensor hooks from showing, to torch.func and to custom functions."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

from ds_xpu.patches import Patch

_OURS = "ds_xpu.zero.gathering.saved_weights"


def _lift_our_hooks() -> None:
    from torch.autograd import graph

    stock = graph.disable_saved_tensors_hooks

    @contextmanager
    def disable_saved_tensors_hooks(error_message: str) -> Iterator[None]:
        ours = sys.modules.get(_OURS)
        with ours.without_hooks() if ours else nullcontext(), stock(error_message):
            yield

    graph.disable_saved_tensors_hooks = disable_saved_tensors_hooks


def _keep_saved_parameters() -> None:
    from torch.autograd.function import BackwardCFunction

    stock = vars(BackwardCFunction.__base__)["saved_tensors"].__get__

    def saved_tensors(context: object) -> object:
        ours = sys.modules.get(_OURS)
        return ours.as_they_were_saved(partial(stock, context)) if ours else stock(context)

    BackwardCFunction.saved_tensors = property(saved_tensors)  # type: ignore[assignment]


PARAMETERS = Patch(
    name="saved_parameters",
    reason="Under ZeRO-3's saved-tensor hooks, a custom function's weight loses its attributes.",
    replaces=("torch.autograd.function:BackwardCFunction.saved_tensors",),
    apply=_keep_saved_parameters,
)
TRANSFORMS = Patch(
    name="function_transforms",
    reason="torch.func refuses to run under the saved-tensor hooks that ZeRO-3 needs.",
    replaces=("torch.autograd.graph:disable_saved_tensors_hooks",),
    apply=_lift_our_hooks,
    after="torch",  # before its compiler, which knows that function by its identity
)
