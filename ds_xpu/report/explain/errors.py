"""Errors known by their form alone: Python's and C++'s exceptions, and a program's last words."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from ds_xpu.report.explain.blocks import Block, decoded, is_remark

_FRAME = re.compile(rb'File "([^"\r\n]{1,400})", line (\d+)')
_MARKS = (b"Error", b"Exception", b"what():", b"error: ", b"ERROR: ", b'File "', b"ds_xpu.")
# Ranks, hosts, times and log levels come first. Source code, in a traceback, does not end so.
_PREFIX = rb"(?:^[\W\d]*|[]):|>] *|\d +|^E +)"
_NAME = rb"(?:(?:\w+\.)*(?:[A-Z_]\w*Error|\w*Exception)|ds_xpu(?:\.\w+)*\.[A-Z]\w+)"
_EXCEPTION = re.compile(_PREFIX + rb"(?P<text>(?:%s(?:: .*|:?\s*$)|what\(\): .*))" % _NAME)
_COMPLAINT = re.compile(_PREFIX + rb"(?P<text>(?:[Ff]atal )?(?:[Ee]rror|ERROR): .*[a-z]{2}.*)")
_ANY_EXCEPTION = re.compile(rb"(?:\w+\.)*[A-Z]\w*[a-z]\w*(?:: .*|\s*)")
_METRIC = re.compile(rb"\w+: [-+\d.e%]+(?:\W.*)?")
_LONGEST_PREFIX = 300
_LINES_BELOW_A_FRAME = 6


@dataclass(frozen=True)
class Error:
    line: int
    text: bytes
    frame: str  # the traceback's innermost, as FILE:LINE, or empty
    is_exception: bool
    traceback: range  # its lines


def find_errors(block: Block) -> Iterator[Error]:
    """In the log's order. Only the few lines that may matter are looked at."""
    present = (re.escape(mark) for mark in _MARKS if mark in block.text)
    marks = (match.start() for mark in present for match in re.finditer(mark, block.text))
    frame, frame_line, top, done = "", 0, 0, 0
    line, counted = block.first_line, 0
    for position in sorted(marks):
        if position < done:
            continue
        before, after = block.before(position), block.after(position)
        line, counted = line + block.text.count(b"\n", counted, position), position
        done = position + len(after)
        if located := _FRAME.match(after):
            top = top if frame else line
            frame, frame_line = f"{decoded(located[1])}:{int(located[2])}", line
            if below := _exception_below(block, done, before):
                text, done = below
                end = line + block.text.count(b"\n", position, done)
                yield Error(end, text, frame, True, range(top, end))
                frame = ""
            continue
        own_frame = frame if line - frame_line <= _LINES_BELOW_A_FRAME else ""
        whole = before[-_LONGEST_PREFIX:] + after
        exception = _EXCEPTION.search(whole)
        match = exception or _COMPLAINT.search(whole)
        if not match or is_remark(before) or (not own_frame and _METRIC.fullmatch(match["text"])):
            continue
        yield Error(
            line,
            match["text"],
            own_frame,
            bool(exception),
            range(top, line) if own_frame else range(0),
        )
        frame = ""


def _exception_below(block: Block, position: int, indent: bytes) -> tuple[bytes, int] | None:
    """The line that ends a traceback, and where. An exception's name need not end in Error."""
    if not indent.endswith(b"  ") or is_remark(indent):
        return None
    prefix = indent[:-2]
    for _ in range(_LINES_BELOW_A_FRAME):
        position += 2 if block.text.startswith(b"\r\n", position) else 1
        line = block.after(position)
        position += len(line)
        if not line.startswith(prefix + b"   "):
            text = line.removeprefix(prefix)
            is_end = line.startswith(prefix) and _ANY_EXCEPTION.fullmatch(text)
            return (text, position) if is_end else None
    return None
