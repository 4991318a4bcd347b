"""Find the keys and values that DeepSpeed would refuse, ignore or misread."""

import difflib
import re
from collections.abc import Iterable, Iterator
from typing import Any

from ds_xpu.report.config import schema
from ds_xpu.report.config.schema import Section
from ds_xpu.report.config.source import Config
from ds_xpu.report.findings import Check

_QUOTED_LITERAL = re.compile(r"(true|false|[-+]?[\d.]*\d(?:e[-+]?\d+)?),?", re.IGNORECASE)
_SIMILAR_ENOUGH = 0.75
_MEANT_INSTEAD = {"max_grad_norm": "gradient_clipping", "learning_rate": "optimizer.params.lr"}


def check_keys(config: Config) -> tuple[Config, list[Check]]:
    """The findings, and the config without their keys, so that the parser can judge the rest."""
    root = schema.schema_for(config)
    checks = []

    def sound_part(values: Config, section: Section, path: str) -> Config:
        kept = {}
        for key, value in values.items():
            fault = _check_key(key, section, path, root) or _check_value(key, value, section, path)
            if fault:
                checks.append(fault)
            elif (inner := section.keys[key]) and isinstance(value, dict):
                kept[key] = sound_part(value, inner, _join(path, key))
            else:
                kept[key] = value
        return kept

    return sound_part(config, root, ""), checks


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
    if meant:
        return Check("config.unknown-key", "fail", summary, f"Did you mean {meant}?")
    if section.refuses_others:
        return Check("config.unknown-key", "fail", summary, "Remove it.")
    return Check("config.unknown-key", "warn", summary, "Remove it, unless your script reads it.")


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
    if name in names or name == "auto" or (section == "optimizer" and name.lower() in names):
        return None
    nearest = _nearest(name, names, cutoff=0.6)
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
