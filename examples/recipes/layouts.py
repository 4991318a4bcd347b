"""Turns a record in any usual layout into one that TRL's SFTTrainer takes."""

import json
from typing import Any
from unicodedata import normalize

from sources import BadData, Row
from trl.data_utils import maybe_convert_to_chatml

_LAYOUTS = (
    '"messages", "conversations", "prompt" and "completion", "text", or "instruction" and "output"'
)
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}


def to_sample(record: object, has_template: bool) -> Row:
    """`has_template` says whether the model has a chat template."""
    fields = _named(record, "each record")
    if "messages" in fields or "conversations" in fields:
        chat = _chat(fields.get("messages") or fields.get("conversations"), "messages")
        return {"messages": _system(fields, chat) + chat} | _for_the_template(fields)
    if "prompt" in fields and "completion" in fields:
        return _pair(fields)
    if "text" in fields:
        return {"text": _text(fields, "text")}
    if "instruction" in fields and "output" in fields:
        return _alpaca(fields, has_template)
    raise BadData(f"it needs the columns {_LAYOUTS}, but has {list(fields)}")


def is_chat(sample: Row) -> bool:
    return "tools" in sample


def _pair(fields: Row) -> Row:
    names = ("prompt", "completion")
    if all(isinstance(fields[name], list) for name in names):
        return {name: _chat(fields[name], name) for name in names} | _for_the_template(fields)
    if any(isinstance(fields[name], list) for name in names):
        raise BadData('"prompt" and "completion" must be both text or both messages')
    return {name: _text(fields, name) for name in names}


def _alpaca(fields: Row, has_template: bool) -> Row:
    asked = [str(fields[name]) for name in ("instruction", "input") if fields.get(name)]
    history = [str(text) for pair in _parsed(fields.get("history") or []) for text in pair]
    turns = [*history, "\n\n".join(asked), _text(fields, "output")]
    chat = [{"role": ("user", "assistant")[at % 2], "content": t} for at, t in enumerate(turns)]
    *prompt, answer = _system(fields, chat) + chat
    if has_template:
        return {"prompt": prompt, "completion": [answer]} | _for_the_template(fields)
    return {"prompt": "".join(f"{each['content']}\n\n" for each in prompt), "completion": turns[-1]}


def _system(fields: Row, chat: list[Row]) -> list[Row]:
    is_wanted = fields.get("system") and chat[0]["role"] != "system"
    return [{"role": "system", "content": fields["system"]}] if is_wanted else []


def _for_the_template(fields: Row) -> Row:
    """Every chat has both, so that a dataset's columns do not depend on its first row."""
    options = dict(_parsed(fields.get("chat_template_kwargs") or {}))
    if fields.get("documents"):
        options["documents"] = _parsed(fields["documents"])
    tools = json.dumps(_parsed(fields.get("tools") or []), ensure_ascii=False)
    return {"tools": tools, "chat_template_kwargs": options}


def _chat(value: Any, name: str) -> list[Row]:
    messages = _parsed(value) if str(value).lstrip().startswith("[") else value
    if not isinstance(messages, list) or not messages:
        raise BadData(f'"{name}" must be a list of messages, and not empty')
    named = [_named(each, "a message") for each in messages]
    return list(map(_message, maybe_convert_to_chatml({"messages": named})["messages"]))


def _message(fields: Row) -> Row:
    """It keeps every field, since only the template knows which it reads."""
    role = fields.get("role")
    if not isinstance(role, str) or (fields.get("content") is None and "tool_calls" not in fields):
        given = [name for name, value in fields.items() if value is not None]
        raise BadData(f'a message needs "role" and "content", but has {given}')
    # Many templates drop a turn whose role they do not know.
    role = normalize("NFKC", role).strip().rstrip(".:").lower()
    if role == "function_call":  # ShareGPT's
        calls = _parsed(fields["content"])
        calls = calls if isinstance(calls, list) else [calls]
        wrapped = [{"type": "function", "function": call} for call in calls]
        return {"role": "assistant", "content": "", "tool_calls": wrapped}
    for call in fields.get("tool_calls") or ():
        function = call.get("function", call)
        if "arguments" in function:  # OpenAI writes them as text, and templates take objects
            function["arguments"] = _parsed(function["arguments"] or {})
    return fields | {
        "role": _SHAREGPT_ROLES.get(role, role),
        "content": fields.get("content") or "",
    }


def _named(value: object, what: str) -> Row:
    if not isinstance(value, dict):
        raise BadData(f"{what} must be an object with named fields")
    return {name.strip().lower(): field for name, field in value.items()}


def _text(fields: Row, name: str) -> str:
    if not isinstance(fields[name], str) or not fields[name].strip():
        raise BadData(f'"{name}" must be text, and not empty')
    return fields[name]


def _parsed(value: Any) -> Any:
    """Tables hold lists and objects as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise BadData(f"{value[:40]!r} must be JSON ({error.msg})") from None
