"""Small workarounds for other projects' faults, where they offer no hook.

`registry` finds every `Patch` in this folder. These modules load before torch does, so they import
torch and DeepSpeed only inside their functions.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True, eq=False)
class Patch:
    name: str
    reason: str
    # The other project's names that it replaces, written "module:Class.method". It applies
    # wherever they exist.
    replaces: tuple[str, ...] = ()
    # Does its imports first and its assignments last, so that a failure leaves upstream whole.
    apply: Callable[[], None]
    after: str = "deepspeed"  # the module whose import sets it off
    switch: str | None = None  # a DS_XPU_* variable, on by default, that turns it off
    unneeded: Callable[[], str | None] = lambda: None  # why this process can do without it
    needs_devices: bool = True  # False for a command that is often run on a node without a GPU


def came_later(module: str, name: str) -> str | None:
    """For `unneeded`, where releases without the name do not have the fault either."""
    is_older = module in sys.modules and not hasattr(sys.modules[module], name)
    return f"this release of {module} has no {name}" if is_older else None
