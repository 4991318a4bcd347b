"""The phrases by which an error is known, and how much of a matching line is quoted.

A phrase is literal text, whatever its case and spacing. In it:

- `*` stands for anything within the line, and is never quoted, since it could be a secret;
- `<<name>>` stands for one path, symbol or number, and is quoted;
- `<<...>>` is otherwise a regular expression, in lower case and without groups that capture.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from ds_xpu.commands.redaction import MASK
from ds_xpu.report.explain.blocks import Block, decoded

_EXPRESSION = re.compile(rb"<<(.+?)>>(?!>)")
_NAME = rb"[\w.+/:@-]{1,300}"
# A web page or a chat leaves no-break spaces and curly quotes.
_LOOSE = {
    ord("*"): rb"([^\r\n]{0,300}?)",
    ord(" "): rb"(?:\s|\xc2\xa0)+",
    ord("'"): rb"(?:['`]|\xe2\x80[\x98\x99])",
    ord('"'): rb'(?:"|\xe2\x80[\x9c\x9d])',
}
_EXCEPTION_NAME = re.compile(rb"(?:\b\w{1,60}(?:Error|Warning): [\w\[\]]{0,30}|\b[A-Z_]{0,30})\Z")


@dataclass(frozen=True)
class Phrase:
    text: str

    @cached_property
    def words(self) -> list[bytes]:
        """The longest first, as the least likely to be in a log."""
        words = Block(_EXPRESSION.sub(b" ", self.text.encode())).words
        return sorted(words, key=len, reverse=True)

    @cached_property
    def pattern(self) -> re.Pattern[bytes]:
        parts = _EXPRESSION.split(self.text.encode())
        parts[::2] = (
            b"".join(_LOOSE.get(byte) or re.escape(bytes([byte])) for byte in literal.lower())
            for literal in parts[::2]
        )
        parts[1::2] = (_NAME if part == b"name" else b"(?:%s)" % part for part in parts[1::2])
        return re.compile(b"".join(parts))

    def matches(self, block: Block) -> Iterator[re.Match[bytes]]:
        if all(word in block.vocabulary for word in self.words):
            yield from self.pattern.finditer(block.lower_case)


def quote(block: Block, match: re.Match[bytes]) -> str:
    """The error alone. The rest of its line is masked: it can hold a command with its tokens."""
    before, mask = block.before(match.start()), f" {MASK} ".encode()
    lead = _EXCEPTION_NAME.search(before)
    start = match.start() - (len(lead[0]) if lead else 0)
    parts = [mask * _says_something(block.before(start))]
    for group in range(1, match.re.groups + 1):
        gap = block.text[slice(*match.span(group))]
        parts += [block.text[start : match.start(group)], mask if _says_something(gap) else gap]
        start = match.end(group)
    parts += [block.text[start : match.end()], mask * _says_something(block.after(match.end()))]
    return decoded(b"".join(parts))


def _says_something(text: bytes) -> bool:
    return bool(text.strip(b" \t.,:;!'\"()[]"))
