"""Find the known failures of signatures.toml in a log of any size."""

import re
import string
import sys
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from io import BytesIO
from typing import BinaryIO

from ds_xpu.report.commands import Command, add_file_argument, opened
from ds_xpu.report.findings import Check, Report, Status, Table, UsageError, fix
from ds_xpu.report.redaction import redact

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# Blocks, not lines: a notebook or a progress bar can be one line of any length.
BLOCK_SIZE = 1 << 20
_OVERLAP = 1 << 12
_CONTEXT = 120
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
# What these stand for in a phrase. A web page or a chat leaves no-break spaces and curly quotes.
_LOOSE = {
    ord("*"): rb"[^\r\n]{0,300}?",
    ord(" "): rb"(?:\s|\xc2\xa0)+",
    ord("'"): rb"(?:'|\xe2\x80[\x98\x99])",
    ord('"'): rb'(?:"|\xe2\x80[\x9c\x9d])',
}
_KEPT_IN_WORDS = string.ascii_letters + "\n"
_TO_WORDS = bytes(
    ord(chr(byte).lower() if chr(byte) in _KEPT_IN_WORDS else " ") for byte in range(256)
)


@dataclass(frozen=True)
class Phrase:
    text: str
    words: frozenset[bytes]
    pattern: re.Pattern[bytes]

    @classmethod
    def parse(cls, text: str, followed_by: str) -> "Phrase":
        literal = text.lower().encode()
        pattern = b"".join(_LOOSE.get(byte) or re.escape(bytes([byte])) for byte in literal)
        return cls(text, _words(literal), re.compile(pattern + followed_by.encode()))


@dataclass(frozen=True)
class Signature:
    id: str
    status: Status
    phrases: tuple[Phrase, ...]
    cause: str
    fix: str


@dataclass(frozen=True)
class Sighting:
    signature: Signature
    line: int
    text: str


@cache
def signatures() -> tuple[Signature, ...]:
    entries = tomllib.loads((files("ds_xpu.report") / "signatures.toml").read_text("utf-8"))
    return tuple(
        Signature(
            id=f"log.{name}",
            status=entry.get("status", "fail"),
            phrases=tuple(
                Phrase.parse(text, entry.get("followed_by", "")) for text in entry["phrases"]
            ),
            cause=entry["cause"],
            fix=fix(entry["fix"], *entry.get("commands", [])),
        )
        for name, entry in entries.items()
    )


def explain(log: BinaryIO) -> Report:
    sightings = _scan(log)
    if not sightings:
        advice = fix("Check the machine that ran the job:", "ds_xpu_report")
        nothing = Check(
            "log.unknown", "skip", "Nothing in this log matches a known failure.", advice
        )
        return Report([nothing], "No known failure found.", [Table("matches", "", [])])
    checks = [
        Check(seen.signature.id, seen.signature.status, seen.signature.cause, seen.signature.fix)
        for seen in sightings
    ]
    rows = [{"id": seen.signature.id, "line": seen.line, "text": seen.text} for seen in sightings]
    return Report(checks, "No known failure found.", [Table("matches", "First seen at", rows)])


def recognise(error: str) -> Signature | None:
    """The known failure behind an error message, if there is one."""
    sightings = _scan(BytesIO(error.encode(errors="replace")))
    return next((seen.signature for seen in sightings if seen.signature.status == "fail"), None)


def _scan(log: BinaryIO) -> list[Sighting]:
    """The first sighting of each signature, in the signatures' order: causes before effects."""
    found: dict[str, Sighting] = {}
    for first_line, block in _blocks(log):
        # One pass over the block spares nearly every phrase a search of its own.
        words, lower_case = _words(block), block.lower()
        for signature in signatures():
            if signature.id in found:
                continue
            candidates = (phrase for phrase in signature.phrases if phrase.words <= words)
            matches = filter(None, (phrase.pattern.search(lower_case) for phrase in candidates))
            if match := min(matches, key=lambda match: match.start(), default=None):
                line = first_line + block.count(b"\n", 0, match.start())
                found[signature.id] = Sighting(signature, line, _quote(block, *match.span()))
    return [found[signature.id] for signature in signatures() if signature.id in found]


def _blocks(log: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Overlapping blocks of plain text, each with the number of its first line."""
    first_line, overlap = 1, b""
    while data := log.read(BLOCK_SIZE):
        if not overlap and data.startswith(_COMPRESSED):
            raise UsageError(
                "the log is compressed: unpack it, as in zcat LOG | ds_xpu_report explain -"
            )
        # NULs fill the holes that several writers leave in one file, and half of UTF-16.
        raw = overlap + data.replace(b"\0", b"")
        yield first_line, _plain(raw)
        overlap = raw[-_OVERLAP:]
        first_line += raw.count(b"\n", 0, len(raw) - len(overlap))


def _plain(block: bytes) -> bytes:
    return _COLOUR_CODE.sub(b"", _ESCAPE.sub(lambda escape: _ESCAPES[escape[0]], block))


def _words(text: bytes) -> frozenset[bytes]:
    # Without their numbers most lines of a training log are the same line.
    distinct_lines = set(text.translate(_TO_WORDS).split(b"\n"))
    return frozenset(b" ".join(distinct_lines).split())


def _quote(block: bytes, start: int, end: int) -> str:
    """The match with some of its line. Secrets go first, since half of one is not recognisable."""
    before = re.split(rb"[\r\n]", block[:start][-_OVERLAP:])[-1]
    after = re.split(rb"[\r\n]", block[end:][:_OVERLAP])[0]
    head, message, tail = (
        redact(re.sub(r"\s+", " ", part.decode("utf-8-sig", errors="replace")))
        for part in (before, block[start:end], after)
    )
    return (head[-_CONTEXT:] + message + tail[:_CONTEXT]).strip()


def _run(arguments: Namespace) -> Report:
    with opened(arguments.file) as log:
        return explain(log)


COMMAND = Command(
    "explain", "find known failures in a log", lambda parser: add_file_argument(parser, "LOG"), _run
)
