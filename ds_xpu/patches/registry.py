"""Finds the patches, applies each at its moment, and remembers how that went."""

import pkgutil
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import NamedTuple

from ds_xpu import activation, hook, patches, settings
from ds_xpu.launch import rank
from ds_xpu.patches import Patch


class Outcome(NamedTuple):
    applied: bool
    why: str
    stood_aside: bool = False  # it was wanted, but a name that it needs is gone


_outcomes: dict[str, Outcome] = {}
_requested: set[str] = set()


@cache
def declared() -> dict[str, Patch]:
    names = (each.name for each in pkgutil.iter_modules(patches.__path__))
    modules = (import_module(f"{patches.__name__}.{name}") for name in names if name[0] != "_")
    values = [value for module in modules for value in vars(module).values()]
    return {value.name: value for value in values if isinstance(value, Patch)}


def is_applied(name: str) -> bool:
    return name in _outcomes and _outcomes[name].applied


def watch() -> None:
    """Have the import hook call `apply_after` for each module that a patch waits for."""
    for patch in declared().values():
        hook.AFTER_IMPORT[patch.after] = f"{__name__}:apply_after"


def apply_after(module: ModuleType) -> None:
    for patch in declared().values():
        if patch.after == module.__name__:
            _apply(patch)


def request(name: str) -> None:
    """For a part of ds_xpu that a program uses by name, and so on whichever accelerator it has."""
    if name in _requested:
        return
    _requested.add(name)
    patch = declared()[name]
    hook.AFTER_IMPORT[patch.after] = f"{__name__}:apply_after"
    if patch.after in sys.modules:
        _apply(patch)


def after_our_optimizers(_module: ModuleType) -> None:
    request("zero_optimizers")


def survey() -> list[dict[str, object]]:
    """For the report. A patch whose module is not imported yet is judged as it would be then."""
    return [
        {
            "patch": name,
            **(_outcomes.get(name) or _judge(patch))._asdict(),
            "reason": patch.reason,
            "replaces": list(patch.replaces),
        }
        for name, patch in declared().items()
    ]


def _apply(patch: Patch) -> None:
    if is_applied(patch.name):
        return
    outcome = _judge(patch)
    if outcome.applied:
        try:
            for name in patch.replaces:
                pkgutil.resolve_name(name)
            patch.apply()
        except (ImportError, AttributeError) as error:
            outcome = Outcome(False, f"a name that it needs is gone ({error})", stood_aside=True)
    _outcomes[patch.name] = outcome
    if outcome.stood_aside:
        rank.warn_once_per_job(
            f"PATCH_{patch.name.upper()}",
            f"the patch {patch.name} stands aside, since {outcome.why}. The stock code runs "
            f"instead. {patch.reason}",
        )


def _judge(patch: Patch) -> Outcome:
    obstacle = _why_unwanted(patch)
    return Outcome(not obstacle, obstacle or f"on importing {patch.after}")


def _why_unwanted(patch: Patch) -> str | None:
    if not find_spec(package := patch.after.partition(".")[0]):
        return f"{package} is not installed"
    if patch.name in _requested:
        return None
    if (asked := activation.asked_for()) and asked.kind is None:
        return asked.reason
    if patch.switch and not settings.flag(patch.switch, default=True):
        return f"{patch.switch} is off"
    # Before `choose`, which looks for devices and so fixes the mask.
    if unneeded := patch.unneeded():
        return unneeded
    if not patch.needs_devices:
        return None
    # A script may still set the mask after its imports, so these patches call `choose` themselves,
    # when they are used.
    if "torch" in sys.modules and "deepspeed.accelerator" not in sys.modules:
        return None if activation.may_be_chosen() else "torch is not an XPU build"
    choice = activation.choose()
    return None if choice.kind else choice.reason
