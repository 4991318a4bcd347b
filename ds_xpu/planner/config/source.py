"""From a config's bytes to its values. DeepSpeed reads Hjson; Trainer and Accelerate, only JSON."""

import codecs
import copy
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import hjson

from ds_xpu.commands.findings import Check, Status
from ds_xpu.commands.text_file import check_encoding, remove_bom

Config = dict[str, Any]

# Strings and comments are matched only to step over them.
_PLACEHOLDER = re.compile(
    r'"(?:\\.|[^"\\\n])*"?|(?://|#).*|/\*[\s\S]*?(?:\*/|\Z)'
    r"|:[ \t]*(\$\{?\w+\}?|\{\{ ?\w+ ?\}\}|<\w+>|%\w+%|@\w+@|[A-Z0-9]*_[A-Z0-9_]+\b)"
)


def read_config(content: bytes, path: str) -> tuple[Config | None, list[Check]]:
    if unreadable := check_encoding("config.encoding", content, path):
        return None, [unreadable]
    text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    if placeholder := _check_placeholders(text):
        return None, [placeholder]
    try:
        config = hjson.loads(text, object_pairs_hook=_refuse_duplicates)
    except hjson.HjsonDecodeError as error:
        # Hjson forgives so much that it stumbles long after the slip, which JSON points at.
        return None, [_syntax_error(_json_error(text) or f"line {error.lineno}: {error.msg}")]
    except IndexError:  # Hjson reads past the end of the text
        return None, [_syntax_error(f"{_json_error(text)}; a comment or string is never closed")]
    except (ValueError, OverflowError, RecursionError) as error:
        return None, [_syntax_error(str(error))]
    if not isinstance(config, dict) or not config:
        return None, [_syntax_error("there is no object with settings in it")]
    return config, list(_check_strict_json(content, text, path, config))


def settings_of(config: Config, prefix: str = "") -> Config:
    """Each value by its dotted name, such as `optimizer.params.lr`."""
    found: Config = {}
    for key, value in config.items():
        if isinstance(value, dict) and value:
            found |= settings_of(value, f"{prefix}{key}.")
        else:
            found[prefix + key] = value
    return found


def auto_keys(config: Config) -> list[str]:
    return [name for name, value in settings_of(config).items() if value == "auto"]


def value_at(config: Config, name: str) -> Any:
    value: Any = config
    for key in name.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def edited(config: Config, changes: Config) -> Config:
    """A copy with new values at some dotted names. None removes the key."""
    result = copy.deepcopy(config)
    for name, value in changes.items():
        path, _, key = name.rpartition(".")
        section = value_at(result, path) if path else result
        if value is None and isinstance(section, dict):
            section.pop(key, None)
        elif isinstance(section, dict):
            section[key] = value
    return result


def _check_placeholders(text: str) -> Check | None:
    """Hjson would take one for text, as it needs no quotes."""
    match = next((match for match in _PLACEHOLDER.finditer(text) if match[1]), None)
    if match is None:
        return None
    line = text.count("\n", 0, match.start()) + 1
    summary = f"line {line}: {match[1][:80]} is a placeholder, which was never filled in."
    advice = "Put a value there, or check the file that your launch script makes from this one."
    return Check("config.syntax", "fail", summary, advice)


def _refuse_duplicates(pairs: list[tuple[str, Any]]) -> Config:
    for key, times in Counter(key for key, _ in pairs).items():
        if times > 1:
            raise ValueError(f'"{key}" is given {times} times in one section')
    return dict(pairs)


def _syntax_error(reason: str) -> Check:
    summary = f"DeepSpeed cannot read the file: {reason}."
    return Check("config.syntax", "fail", summary, "Make it one JSON object, with each key once.")


def _json_error(text: str) -> str | None:
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        return f"line {error.lineno}, column {error.colno}: {error.msg}"
    return None


def _check_strict_json(content: bytes, text: str, path: str, config: Config) -> Iterator[Check]:
    # Only those two fill in "auto", so a config that has one is meant for them.
    status: Status = "fail" if auto_keys(config) else "warn"
    refusal = "Trainer and Accelerate refuse this, though DeepSpeed allows it"
    if content.startswith(codecs.BOM_UTF8):
        summary = f"line 1: the file starts with a byte-order mark. {refusal}."
        yield Check("config.encoding", status, summary, remove_bom(path))
    if error := _json_error(text):
        advice = "Write plain JSON: double quotes, true and false, no comments, no trailing commas."
        yield Check("config.strict-json", status, f"{error}. {refusal}.", advice)
