"""From a config's bytes to its values. DeepSpeed reads Hjson; Trainer and Accelerate, only JSON."""

import codecs
import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

import hjson

from ds_xpu.report.findings import Check, Status
from ds_xpu.report.text_file import check_encoding, remove_bom

Config = dict[str, Any]


def read_config(content: bytes, path: str) -> tuple[Config | None, list[Check]]:
    if unreadable := check_encoding("config.encoding", content, path):
        return None, [unreadable]
    text = "\n".join(content.decode("utf-8-sig").splitlines())
    try:
        config = hjson.loads(text, object_pairs_hook=_refuse_duplicates)
    except hjson.HjsonDecodeError as error:
        # Hjson forgives so much that it stumbles long after the slip, which JSON points at.
        return None, [_syntax_error(_json_error(text) or f"line {error.lineno}: {error.msg}")]
    except (ValueError, OverflowError, RecursionError) as error:
        return None, [_syntax_error(str(error))]
    if not isinstance(config, dict) or not config:
        return None, [_syntax_error("there is no object with settings in it")]
    return config, list(_check_strict_json(content, text, path, config))


def auto_keys(config: Config, prefix: str = "") -> list[str]:
    keys = []
    for key, value in config.items():
        if isinstance(value, dict):
            keys += auto_keys(value, f"{prefix}{key}.")
        elif value == "auto":
            keys.append(prefix + key)
    return keys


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
    refusal = "DeepSpeed reads this, but Trainer and Accelerate refuse it"
    if content.startswith(codecs.BOM_UTF8):
        summary = f"line 1: the file starts with a byte-order mark. {refusal}."
        yield Check("config.encoding", status, summary, remove_bom(path))
    if error := _json_error(text):
        advice = "Write plain JSON: double quotes, true and false, no comments, no trailing commas."
        yield Check("config.strict-json", status, f"{error}. {refusal}.", advice)
