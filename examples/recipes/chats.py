"""Writes a chat out with the model's template, and finds its answers in the text.

An answer is whatever the template adds to the prompt that the model would get for that turn. Some
templates rewrite earlier turns, as Qwen 3's drops their reasoning. Such a chat is split in parts.
"""

from os.path import commonprefix
from typing import Any, NamedTuple

from jinja2 import TemplateError
from sources import BadInput, Row, Unusable

_USUAL_ROLES = ("system", "user", "assistant", "tool")


class Text(NamedTuple):
    whole: str
    learnt: list[tuple[int, int]]  # the start and the end of each part


def common_length(first: Any, second: Any) -> int:
    """Of the start that two texts, or two lists of tokens, share."""
    return len(commonprefix([first, second]))  # noqa: RUF071, since these are not paths


class Chats:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._stops = (*tokenizer.get_added_vocab(), tokenizer.eos_token)
        self._checked: set[Any] = set()

    def texts(self, sample: Row) -> list[Text]:
        messages, options = sample["messages"], sample["options"]
        self._check_roles(messages)
        found: list[Text] = []
        for at, answer in enumerate(messages):
            if answer["role"] != "assistant" or answer.get("weight") == 0 or at == 0:
                continue
            if not (answer["content"].strip() or answer.get("tool_calls")):
                raise Unusable(f"the answer in turn {at + 1} is empty")
            self._check_turns(messages[: at + 1], options)
            whole, start = self._written(messages[: at + 1], options)
            said = answer["content"].rpartition("</think>")[2]
            if "".join(said.split()) not in "".join(whole[start:].split()):
                raise BadInput(f"the chat template would change the answer in turn {at + 1}")
            earlier = found.pop().learnt if found and whole.startswith(found[-1].whole) else []
            found.append(Text(whole, [*earlier, (start, len(whole))]))
        if not found:
            raise Unusable("it has no answer to learn")
        return found

    def _written(self, messages: list[Row], options: Row) -> tuple[str, int]:
        """The chat, and where its last turn begins."""
        write, options = self._tokenizer.apply_chat_template, options | {"tokenize": False}
        try:
            prompt = write(messages[:-1], add_generation_prompt=True, **options)
            whole = write(messages, **options).rstrip()
        except (TemplateError, TypeError) as error:
            raise Unusable(f"the chat template refuses it: {error}") from None
        if not whole.endswith(self._stops):  # the model must learn to stop
            whole += self._tokenizer.eos_token
        return whole, common_length(prompt, whole)

    def _check_roles(self, messages: list[Row]) -> None:
        template = str(self._tokenizer.chat_template).replace("'", '"')
        for role in (each["role"] for each in messages):
            if role not in _USUAL_ROLES and f'== "{role}"' not in template:
                raise BadInput(f"the role {role!r} is unknown: use {', '.join(_USUAL_ROLES)}")

    def _check_turns(self, messages: list[Row], options: Row) -> None:
        """Writes the same chat with a mark for each turn, and looks for the marks."""
        marks = [_marks(at, each) for at, each in enumerate(messages)]
        shape = (tuple(zip((each["role"] for each in messages), marks, strict=True)), *options)
        if shape in self._checked:
            return
        whole, start = self._written(list(map(_marked, messages, marks)), options)
        for at, (message, theirs) in enumerate(zip(messages, marks, strict=True)):
            part = whole[start:] if at == len(messages) - 1 else whole[:start]
            for mark in filter(None, theirs):
                what = f"{'a tool call' if 'call' in mark else 'the text'} of turn {at + 1}"
                if mark not in part:
                    harm = "move" if mark in whole else "drop"
                    raise BadInput(
                        f"the chat template would {harm} {what}, whose role is {message['role']}. "
                        "Give another template with --chat_template_path"
                    )
        self._checked.add(shape)


def _marks(at: int, message: Row) -> tuple[str, ...]:
    """For its text, and for each of its tool calls."""
    calls = (f"turn{at}call{number}x" for number, _ in enumerate(message.get("tool_calls") or ()))
    return f"turn{at}text" if message["content"].strip() else "", *calls


def _marked(message: Row, marks: tuple[str, ...]) -> Row:
    calls = [
        call | {"function": call["function"] | {"name": mark}}
        if "function" in call
        else call | {"name": mark}
        for call, mark in zip(message.get("tool_calls") or (), marks[1:], strict=True)
    ]
    return message | {"content": marks[0]} | ({"tool_calls": calls} if calls else {})
