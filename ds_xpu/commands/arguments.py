"""What a subcommand is, and the arguments that several of them share."""

import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import BinaryIO

from ds_xpu.commands.findings import Report, UsageError

_LARGEST_FILE = 1 << 20
_LARGEST_COUNT = 1e15
_MULTIPLIERS = {"k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}


@dataclass(frozen=True)
class Command:
    """`run` also gets `json` and `timeout`. It prints nothing, and may raise `UsageError`."""

    name: str
    purpose: str
    add_arguments: Callable[[ArgumentParser], None]
    run: Callable[[Namespace], Report]


def add_file_argument(parser: ArgumentParser, metavar: str = "FILE") -> None:
    parser.add_argument("file", metavar=metavar, help="a path, or - for standard input")


def whole_number(text: str) -> int:
    """An argument such as 4, 7e9 or 7B."""
    multiplier = _MULTIPLIERS.get(text[-1:].lower())
    try:
        number = round(float(text[:-1]) * multiplier, 0) if multiplier else float(text)
    except ValueError:
        number = 0
    if not (1 <= number <= _LARGEST_COUNT and number % 1 == 0):
        raise ArgumentTypeError(f"{text!r} is not a whole number from 1 to 1e15")
    return int(number)


@contextmanager
def opened(path: str) -> Iterator[BinaryIO]:
    if path == "-" and sys.stdin is None:
        raise UsageError("cannot read standard input: it is closed")
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as stream:
            yield stream
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error


def read_file(path: str) -> bytes:
    with opened(path) as stream:
        content = stream.read(_LARGEST_FILE + 1)
    if len(content) > _LARGEST_FILE:
        raise UsageError(f"{path} is over the limit of 1 MiB; is it the right file?")
    return content


def file_name(path: str) -> str:
    """What to call the file in a command to paste."""
    return "FILE" if path == "-" else path
