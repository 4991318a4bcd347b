"""Turns a record in any usual layout into text, a pair of texts, or a chat.

In a chat, the answers are what is learnt, but for those with `"weight": 0`.
"""

import json
from typing import Any
from unicodedata import normalize

from sources import BadInput, Row, Unusable

_LAYOUTS = (
    '"messages", "conversations", "prompt" and "completion", "text", or "instruction" and "output"'
)
_ROLES = {
    **dict.fromkeys(["human", "prompter", "customer"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "gpt4", "gpt-4", "bing", "bard", "claude"], "assistant"),
    **dict.fromkeys(["model", "bot", "chatbot", "ai"], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "ipython"], "tool"),
    "developer": "system",
}
_INPUTS = ("input", "context", "text")
_ANSWERS = ("output", "response", "answer", "completion", "target", "summary")
_WEIGHTS = ("weight", "train", "training")
_SWITCH = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}


def to_sample(record: object, has_template: bool) -> tuple[str, Row]:
    """The layout's name too. `has_template` says whether the model has a chat template."""
    fields = _named(record, "each record")
    for name in ("messages", "conversations"):
        if fields.get(name):
            return f'chats in "{name}"', _as_chat(fields, _chat(fields[name], name))
    if "prompt" in fields and "completion" in fields:
        return '"prompt" and "completion"', _pair(fields)
    for name in _ANSWERS:
        if "instruction" in fields and name in fields:
            return f'"instruction" and "{name}"', _alpaca(fields, name, has_template)
    if "text" in fields:
        text = _text(fields, "text")
        _refuse_left_out(fields, ("instruction", "prompt", "question", *_ANSWERS), text, '"text"')
        return 'running text in "text"', {"text": text}
    raise Unusable(f"it needs the columns {_LAYOUTS}, but has {list(fields)}")


def kind_of(sample: Row) -> str:
    return "a chat" if "messages" in sample else "text" if "text" in sample else "a pair of texts"


def _pair(fields: Row) -> Row:
    prompt, completion = fields["prompt"], fields["completion"]
    _refuse_left_out(fields, ("instruction", "input", "context"), str(prompt), '"prompt"')
    if isinstance(prompt, list) and isinstance(completion, list):
        context = [each | _unlearnt(each) for each in _chat(prompt, "prompt")]
        return _as_chat(fields, context + _chat(completion, "completion"))
    if completion and (isinstance(prompt, list) or isinstance(completion, list)):
        raise BadInput('"prompt" and "completion" must be both text or both messages')
    system = f"{fields['system']}\n\n" if fields.get("system") else ""
    return {"prompt": system + _text(fields, "prompt"), "completion": _text(fields, "completion")}


def _alpaca(fields: Row, answer_name: str, has_template: bool) -> Row:
    instruction, answer = str(fields["instruction"] or ""), _text(fields, answer_name)
    inputs = {name: str(fields[name]) for name in _INPUTS if fields.get(name) not in (None, "")}
    # Stanford's own file has the whole record once more, written out in "text".
    if all(each.strip() in inputs.get("text", "") for each in (instruction, answer)):
        del inputs["text"]
    if len(inputs) > 1:
        raise BadInput(f"it is not clear which of {list(inputs)} goes with the instruction")
    if not (question := "\n\n".join(filter(str.strip, [instruction, *inputs.values()]))):
        raise Unusable('"instruction" is empty')
    history = [str(text) for pair in _parsed(fields.get("history") or []) for text in pair]
    turns = [*history, question, answer]
    chat = [{"role": ("user", "assistant")[at % 2], "content": t} for at, t in enumerate(turns)]
    sample = _as_chat(fields, [each | _unlearnt(each) for each in chat[:-1]] + chat[-1:])
    if has_template:
        return sample
    prompt = "".join(f"{each['content']}\n\n" for each in sample["messages"][:-1])
    return {"prompt": prompt, "completion": answer}


def _refuse_left_out(fields: Row, names: tuple[str, ...], used: str, what: str) -> None:
    for name in names:
        if isinstance(value := fields.get(name), str) and value.strip() not in used:
            raise BadInput(
                f'"{name}" is not part of {what}, and would be left out. Remove that column, or '
                'name the question "instruction" and the answer "output"'
            )


def _unlearnt(message: Row) -> Row:
    return {"weight": 0} if message["role"] == "assistant" else {}


def _as_chat(fields: Row, messages: list[Row]) -> Row:
    if fields.get("system") and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": fields["system"]}, *messages]
    options = dict(_parsed(fields.get("chat_template_kwargs") or {}))
    for name in ("tools", "documents"):
        if value := _parsed(fields.get(name) or []):
            options[name] = value
    return {"messages": messages, "options": options}


def _chat(value: Any, name: str) -> list[Row]:
    messages = _parsed(value) if str(value).lstrip().startswith("[") else value
    if not isinstance(messages, list) or not messages:
        raise Unusable(f'"{name}" must be a list of messages, and not empty')
    return [_message(_named(each, "a message")) for each in messages]


def _message(given: Row) -> Row:
    """It keeps every field, since only the template knows which it reads."""
    sharegpt = {"from": "role", "value": "content"}
    fields = {sharegpt.get(name, name): each for name, each in given.items() if each is not None}
    role = fields.get("role")
    if not isinstance(role, str) or not ("content" in fields or "tool_calls" in fields):
        raise Unusable(f'a message needs "role" and "content", but has {list(fields)}')
    role = normalize("NFKC", role).strip().rstrip(".:").lower()
    if role == "function_call":  # ShareGPT's
        calls = _parsed(fields.pop("content"))
        calls = calls if isinstance(calls, list) else [calls]
        role = "assistant"
        fields["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    for call in fields.get("tool_calls") or ():
        function = call.get("function", call)
        if "arguments" in function:  # OpenAI writes them as text, and templates take objects
            function["arguments"] = _parsed(function["arguments"] or {})
    weights = [_weight(name, fields.pop(name)) for name in _WEIGHTS if name in fields]
    role = _ROLES.get(role, role)
    fields |= {"role": role, "content": _content(fields.get("content", ""), role)}
    return fields if all(weights) else fields | {"weight": 0}


def _weight(name: str, value: Any) -> int:
    if (weight := _SWITCH.get(str(value).strip().lower())) is None:
        raise BadInput(f'a turn is learnt or not, so its "{name}" must be 1 or 0, not {value!r}')
    return weight


def _content(value: Any, role: str) -> str:
    if isinstance(value, str | int | float):
        return str(value)
    parts = value if isinstance(value, list) else [value]
    texts = [_part(each) for each in parts]
    if None not in texts:
        return "".join(map(str, texts))
    if role == "tool":
        return json.dumps(value, ensure_ascii=False)
    raise Unusable(
        f"the {role}'s turn has a part that is not text: {parts[texts.index(None)]!s:.60}"
    )


def _part(value: Any) -> str | None:
    """OpenAI's and Anthropic's content is a list of these."""
    if isinstance(value, dict):
        fields = _named(value, "a part")
        is_text = str(fields.get("type", "text")).strip().lower().endswith("text")
        value = fields.get("text", fields.get("value")) if is_text else None
    return value if isinstance(value, str) else None


def _named(value: object, what: str) -> Row:
    if not isinstance(value, dict):
        raise Unusable(f"{what} must be an object with named fields")
    return {name.strip().lower(): field for name, field in value.items()}


def _text(fields: Row, name: str) -> str:
    value = fields[name]
    if not isinstance(value, str | int | float) or not str(value).strip():
        raise Unusable(f'"{name}" must be text, and not empty')
    return value if isinstance(value, str) else json.dumps(value)


def _parsed(value: Any) -> Any:
    """Tables hold lists and objects as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise Unusable(f"{value[:40]!r} must be JSON ({error.msg})") from None
