"""A log of any size as plain text, without what terminals, notebooks and JSON did to it."""

import re
import string
from collections.abc import Iterator
from functools import cached_property
from typing import BinaryIO

from ds_xpu.commands.findings import UsageError
from ds_xpu.report.explain.result_codes import name_numbers

# Blocks, not lines: a notebook or a progress bar can be one line of any length.
BLOCK_SIZE = 1 << 20
_OVERLAP = 1 << 13
_LONGEST_LINE = 1 << 11
_COMPRESSED = (b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"PK\x03\x04", b"BZh9")

_COLOUR_CODE = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")
# As JSON and repr() write them. A line end becomes \r, which does not count as a line of the file.
_ESCAPES = {
    **dict.fromkeys([rb"\u001b", rb"\u001B", rb"\x1b"], b"\x1b"),
    **dict.fromkeys([rb"\n", rb"\r"], b"\r"),
    rb"\t": b" ",
    rb"\"": b'"',
    rb"\'": b"'",
    rb"\u0027": b"'",
}
_ESCAPE = re.compile(b"|".join(map(re.escape, _ESCAPES)))
_REST_OF_LINE = re.compile(rb"[^\r\n]{0,%d}" % _LONGEST_LINE)
_WARNING = re.compile(rb"(?i:warning\b|(?<![a-z])warn\b|exception ignored)|\bW\d{3,4} ")
_NOTE = re.compile(rb"(?<![A-Z])(?:INFO|DEBUG)\b")
_EXCEPTION = re.compile(rb"\wError: ")
_KEPT_IN_WORDS = string.ascii_letters + "\n"
_TO_WORDS = bytes(
    ord(chr(byte).lower() if chr(byte) in _KEPT_IN_WORDS else " ") for byte in range(256)
)


class Block:
    def __init__(self, text: bytes, first_line: int = 1) -> None:
        self.text, self.first_line = text, first_line

    @cached_property
    def lower_case(self) -> bytes:
        return self.text.lower()

    @cached_property
    def vocabulary(self) -> bytes:
        """One pass for this spares nearly every phrase a search of the whole block."""
        return b" ".join(self.words)

    @cached_property
    def words(self) -> frozenset[bytes]:
        # Without their numbers most lines of a training log are the same line.
        distinct_lines = set(self.text.translate(_TO_WORDS).split(b"\n"))
        return frozenset(b" ".join(distinct_lines).split())

    def line_number(self, position: int) -> int:
        return self.first_line + self.text.count(b"\n", 0, position)

    def before(self, position: int) -> bytes:
        """What its line holds before `position`."""
        window = self.text[max(position - _LONGEST_LINE, 0) : position]
        return window[max(window.rfind(b"\n"), window.rfind(b"\r")) + 1 :]

    def after(self, position: int) -> bytes:
        rest = _REST_OF_LINE.match(self.text, position)
        return rest[0] if rest else b""


def is_remark(line: bytes) -> bool:
    """Whether a line that starts so was logged by a program that then carried on."""
    return bool(_WARNING.search(line) or (_NOTE.search(line) and not _EXCEPTION.search(line)))


def decoded(text: bytes) -> str:
    return " ".join(text.decode("utf-8-sig", errors="replace").split())


def read_blocks(log: BinaryIO) -> Iterator[Block]:
    """They overlap, so that no message is only ever seen cut in two."""
    first_line, overlap, data = 1, b"", log.read(BLOCK_SIZE)
    if data.startswith(_COMPRESSED):
        raise UsageError(
            "the log is compressed: unpack it, as in zcat LOG | ds_xpu_report explain -"
        )
    while data:
        # NULs fill the holes that several writers leave in one file, and half of UTF-16.
        raw, data = overlap + data.replace(b"\0", b""), log.read(BLOCK_SIZE)
        # Half a line can mean something else, so blocks start and end with whole ones if they can.
        overlap = raw[-_OVERLAP:]
        overlap = overlap[overlap.find(b"\n", 0, _LONGEST_LINE) + 1 :]
        end = (raw.rfind(b"\n", -_LONGEST_LINE) + 1 or -_LONGEST_LINE) if data else None
        plain = _COLOUR_CODE.sub(b"", _ESCAPE.sub(lambda escape: _ESCAPES[escape[0]], raw[:end]))
        yield Block(name_numbers(plain), first_line)
        first_line += raw.count(b"\n", 0, len(raw) - len(overlap))
