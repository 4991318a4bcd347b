"""Reads a text or JSON Lines file into the rows that TRL's SFTTrainer takes."""

import json
import re
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

Row = dict[str, Any]

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_LAYOUTS = (("messages",), ("prompt", "completion"), ("text",))


class BadData(ValueError):
    pass


def read_samples(path: Path | None) -> list[Row]:
    """With no file, Python's own language reference, which needs no download."""
    if path is None:
        # The reference repeats some paragraphs, which would then be held out and trained on too.
        return [{"text": text} for text in dict.fromkeys(_paragraphs("\n\n".join(topics.values())))]
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise BadData(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise BadData(f"{path} is not UTF-8 at byte {error.start}: save it as UTF-8") from None
    if "\0" in text:
        raise BadData(f"{path} holds NUL bytes, so it is not text: save it as UTF-8")
    if not text.strip():
        raise BadData(f"{path} is empty")
    if path.suffix.lower() in _JSON_SUFFIXES or re.match(r'\s*\{\s*"', text):
        return _json_lines(text, path)
    return [{"text": paragraph} for paragraph in _paragraphs(text)]


def _paragraphs(text: str) -> list[str]:
    trimmed = "\n".join(line.rstrip() for line in text.split("\n"))
    return [part.strip("\n") for part in trimmed.split("\n\n") if part.strip()]


def _json_lines(text: str, path: Path) -> list[Row]:
    rows: list[Row] = []
    # Not splitlines(), which also cuts at characters that JSON allows within a string.
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            rows.append(_row(line.strip()))
            if _kind(rows[-1]) != _kind(rows[0]):
                raise BadData(f"it has {_kind(rows[-1])}, but the first has {_kind(rows[0])}")
        except BadData as error:
            raise BadData(f"{path}, line {number}: {error}") from None
    return rows


def _row(line: str) -> Row:
    try:
        fields = _fields(json.loads(line), "each line")
    except json.JSONDecodeError as error:
        problem = f"{error.msg} at column {error.colno}"
        raise BadData(f"{problem}; each line must be one whole JSON object") from None
    for layout in _LAYOUTS:
        if all(name in fields for name in layout):
            row = {name: _content(name, fields[name]) for name in layout}
            if len({type(value) for value in row.values()}) > 1:
                raise BadData('"prompt" and "completion" must be both text or both messages')
            return row
    raise BadData(
        f'it needs "text", "messages", or "prompt" and "completion", but has {list(fields)}'
    )


def _fields(value: object, what: str) -> Row:
    if not isinstance(value, dict):
        raise BadData(f"{what} must be one JSON object")
    return {name.strip().lower(): field for name, field in value.items()}


def _content(name: str, value: object) -> str | list[Row]:
    if name != "messages" and isinstance(value, str) and value.strip():
        return value
    if name != "text" and isinstance(value, list) and value:
        return [_message(each) for each in value]
    wanted = {"text": "text", "messages": "a list of messages"}.get(name, "text or messages")
    raise BadData(f'"{name}" must be {wanted}, and not empty')


def _message(value: object) -> Row:
    fields = _fields(value, "a message")
    if not all(isinstance(fields.get(name), str) for name in ("role", "content")):
        raise BadData('a message needs "role" and "content", both as text')
    return {"role": fields["role"].strip().lower(), "content": fields["content"]}


def is_chat(row: Row) -> bool:
    return any(isinstance(value, list) for value in row.values())


def _kind(row: Row) -> str:
    names = " and ".join(f'"{name}"' for name in row)
    return f"{names} as {'a chat' if is_chat(row) else 'plain text'}"
