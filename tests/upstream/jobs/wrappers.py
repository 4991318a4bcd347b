"""Builds each of DeepSpeed's own wrappers, and lists where it differs from its Protocol."""

import inspect
from functools import partial
from typing import Protocol
from unittest.mock import patch

from ds_xpu.zero import upstream
from tests.rigs.worker import run_scenarios
from tests.training.jobs.start import start_distributed
from tests.zero import toy

# With torch's Adam, offload compiles nothing.
OFFLOAD = {
    "zero": {"offload_optimizer": {"device": "cpu"}},
    "params": {"torch_adam": True},
}
CONFIGS = {
    "Stage0Flat": toy.config(0, "fp16"),
    "Stage0PerTensor": toy.config(0, "fp16", "Lion"),
    "Bf16": toy.config(1, "bf16", data_types={"grad_accum_dtype": "fp32"}),
    "Stage12": toy.config(2, "bf16", **OFFLOAD),
    "Stage3": toy.config(3, "bf16", **OFFLOAD),
}


def misfits(protocol, name):
    with patch("ds_xpu.zero.scope.every_job", False):
        engine = toy.start(CONFIGS[name])
    toy.train(engine, 0)  # some attributes appear with the first step
    wrapper = engine.optimizer
    assert type(wrapper) is getattr(upstream, f"Stock{name}")
    found = []
    for base in protocol.__mro__[: protocol.__mro__.index(Protocol)]:
        methods = {
            key: each
            for key, each in vars(base).items()
            if inspect.isfunction(each) and not key.startswith("__")
        }
        for key in [*inspect.get_annotations(base), *methods]:
            if not hasattr(wrapper, key):
                found.append(f"{key}: missing")
            elif key in methods and (error := call_error(methods[key], getattr(wrapper, key))):
                found.append(f"{key}: {error}")
    return found


def call_error(ours, theirs):
    """Either side may call the other's version, by position or by name."""
    listed = list(inspect.signature(ours).parameters.values())[1:]
    named = [each.name for each in listed if each.kind is each.POSITIONAL_OR_KEYWORD]
    # DeepSpeed's profiling decorator hides the signature, but keeps the function in a cell.
    cells = inspect.getclosurevars(getattr(theirs, "__func__", theirs)).nonlocals
    real = [
        name for name in inspect.signature(cells.get("func", theirs)).parameters if name != "self"
    ]
    passes_on_the_rest = len(named) < len(listed)
    if (real[: len(named)] if passes_on_the_rest else real) != named:
        return f"takes {real}, not {named}"
    return None


class Misfit(Protocol):
    gone: int

    def step(self, other): ...


start_distributed()
run_scenarios(
    {name: partial(misfits, getattr(upstream, name), name) for name in CONFIGS}
    | {"misfit": partial(misfits, Misfit, "Stage12")}
)
