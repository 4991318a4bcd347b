"""What a patch says about itself, and a tool for one that lasts a single call."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

TESTED_DEEPSPEED = "DeepSpeed 0.20.3 and 0.20.4"


@dataclass(frozen=True, kw_only=True, eq=False)
class Patch:
    name: str
    reason: str
    tested: str  # the project and its releases
    # Upstream names, written "module:Class.method", each with the fingerprint of its code.
    # `python -m ds_xpu.patches NAME...` prints them. Code that differs among the tested releases
    # has one for each form, with spaces between.
    replaces: Mapping[str, str]
    relies_on: Mapping[str, str] = field(default_factory=dict)  # left as it is, but assumed
    # Does its imports first and its assignments last, so that a failure leaves upstream whole.
    apply: Callable[[], None]
    after: str = "deepspeed"  # the module whose import sets it off
    switch: str | None = None  # a DS_XPU_* variable, on by default, that turns it off
    unneeded: Callable[[], str | None] = lambda: None  # why this process can do without it

    @property
    def fingerprints(self) -> dict[str, str]:
        return {**self.replaces, **self.relies_on}


@contextmanager
def swapped(owner: object, name: str, replacement: object) -> Iterator[None]:
    stock = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, stock)
