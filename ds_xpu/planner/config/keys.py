"""Find the keys and values that DeepSpeed would refuse, ignore or misread."""

import difflib
import re
from collections.abc import Iterable, Iterator
from typing import Any

from ds_xpu.commands.findings import Check, Status
from ds_xpu.planner.config import schema
from ds_xpu.planner.config.schema import Section
from ds_xpu.planner.config.source import Config

_QUOTED_LITERAL = re.compile(r"(true|false|[-+]?[\d.]*\d(?:e[-+]?\d+)?),?", re.IGNORECASE)
_SIMILAR_ENOUGH = 0.75
_MEANT_INSTEAD = {"max_grad_norm": "gradient_clipping", "learning_rate": "optimizer.params.lr"}
_REMOVED_OPTIMIZERS = {"onebitadam": "Adam", "zerooneadam": "Adam", "onebitlamb": "Lamb"}
# How people write a comment where JSON has none.
_NOTE = re.compile(r"[_#/$]|comments?\d*$", re.IGNORECASE)


def check_keys(config: Config) -> tuple[Config, list[Check]]:
    """The findings, and the config without their keys, so that the parser can judge the rest."""
    root = schema.schema_for(config)
    checks = []

    def sound_part(values: Config, section: Section, path: str) -> Config:
        kept = {}
        for key, value in values.items():
            if _NOTE.match(key) and not section.refuses_others:
                continue
            fault = _check_key(key, section, path, root) or _check_value(key, value, section, path)
            if fault:
                checks.append(fault)
            elif (inner := section.keys[key]) and isinstance(value, dict):
                kept[key] = sound_part(value, inner, _join(path, key))
            else:
                kept[key] = value
        return kept

    sound = sound_part(config, root, "")
    return sound, [*checks, *_check_scheduler(config)]


def _check_scheduler(config: Config) -> Iterator[Check]:
    """The trial can find a key that is wrong, but not one that is absent."""
    name = schema.type_of(config, "scheduler")
    if name not in schema.schedulers():
        return
    given = config["scheduler"].get("params")
    if given is None:
        summary = f"{name} needs scheduler.params, even if that is empty."
        yield Check("config.value", "fail", summary, 'Add "params": {} to the scheduler.')
    for key in schema.required_parameters(schema.schedulers()[name]):
        if not (isinstance(given, dict) and key in given):
            yield Check("config.value", "fail", f"{name} needs scheduler.params.{key}.", "Add it.")


def _check_key(key: str, section: Section, path: str, root: Section) -> Check | None:
    name = _join(path, key)
    if path in ("", "zero_optimization") and (notice := schema.removal_notice(path, key)):
        return Check("config.removed-key", "fail", f"{name}: {notice}", f"Remove {name}.")
    if key in section.keys:
        return None

    effect = "refuses" if section.refuses_others else "silently ignores"
    summary = f"DeepSpeed {effect} the unknown key {name}."
    # The same key in another section beats a similar one in this.
    homes = [other for other in _paths(root) if other.rpartition(".")[2] == key]
    nearest = _nearest(key, section.keys)
    meant = _MEANT_INSTEAD.get(key) or (homes[0] if len(homes) == 1 else None)
    meant = meant or (_join(path, nearest) if nearest else _nearest(name, homes, cutoff=0))
    removal = "Remove it." if section.refuses_others else "Remove it, unless your script reads it."
    status: Status = "fail" if section.refuses_others else "warn"
    return Check(
        "config.unknown-key", status, summary, f"Did you mean {meant}?" if meant else removal
    )


def _check_value(key: str, value: Any, section: Section, path: str) -> Check | None:
    name = _join(path, key)
    if section.keys[key] or name in schema.UNCHECKED_SECTIONS:
        return _check_section(name, value)
    if section.converts_text or value == "auto":
        return None
    if isinstance(value, str) and (literal := _QUOTED_LITERAL.fullmatch(value.strip())):
        summary = f"DeepSpeed takes {name} for the text {value!r}, not for a number or a switch."
        return Check("config.value", "fail", summary, f'Write it as "{key}": {literal[1].lower()}.')
    if name in schema.number_keys() and isinstance(value, str | list | dict):
        return Check(
            "config.value", "fail", f"{name} must be a number or a switch.", "Give it one."
        )
    return None


def _check_section(name: str, value: Any) -> Check | None:
    if name in ("optimizer", "scheduler") and isinstance(value, dict) and value:
        return _check_type(name, value.get("type"))
    may_be_null = "." in name or name in ("bf16", "aio")
    is_old_style = name == "zero_optimization" and isinstance(value, bool)
    if isinstance(value, dict) or is_old_style or (value is None and may_be_null):
        return None
    advice = f'Write it as "{name.rpartition(".")[2]}": {{...}}, or remove it.'
    return Check("config.value", "fail", f"{name} must be a section with keys.", advice)


def _check_type(section: str, name: Any) -> Check | None:
    if not (name and isinstance(name, str)):
        return Check(
            "config.value", "fail", f"{section} has no type.", f"Name one in {section}.type."
        )
    names = schema.optimizer_names() if section == "optimizer" else list(schema.schedulers())
    if name in names or (section == "optimizer" and name.lower() in names):
        return None
    if section == "optimizer" and (plain := _REMOVED_OPTIMIZERS.get(name.lower())):
        summary = f"DeepSpeed no longer has its 1-bit and 0/1 optimizers, such as {name}."
        advice = f"Use {plain}, and drop the params that only {name} took, such as freeze_step."
        return Check("config.value", "fail", summary, advice)
    # FusedAdam and adamw_torch mean Adam and AdamW, though NAdam is nearer in spelling.
    within = [
        known for known in names if known.islower() and known in name.lower().replace("_", "")
    ]
    plainest = max(within, key=len, default="").capitalize()
    nearest = _nearest(name, names, cutoff=0.9) or plainest or _nearest(name, names, cutoff=0.6)
    advice = f"Did you mean {nearest}?" if nearest else f"Set {section}.type to one that it has."
    return Check("config.value", "fail", f"DeepSpeed has no {section} {name!r}.", advice)


def _nearest(word: str, choices: Iterable[str], cutoff: float = _SIMILAR_ENOUGH) -> str | None:
    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.strip().lower(), by_lower_case, 1, cutoff)
    return by_lower_case[matches[0]] if matches else None


def _paths(section: Section, path: str = "") -> Iterator[str]:
    for key, inner in section.keys.items():
        yield _join(path, key)
        if inner:
            yield from _paths(inner, _join(path, key))


def _join(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key
