"""The command line. Exit status: 0 fit to train, 1 not, 2 bad usage."""

import argparse
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import BinaryIO

from rich.console import Console

from ds_xpu import __version__
from ds_xpu.report import render
from ds_xpu.report.build import build_kernels
from ds_xpu.report.config import check_config
from ds_xpu.report.config.job import DEVICES, Job
from ds_xpu.report.explain import explain
from ds_xpu.report.findings import Report, UsageError
from ds_xpu.report.hostfile import check_hostfile
from ds_xpu.report.machine import examine
from ds_xpu.report.overview import overview
from ds_xpu.report.selftest import selftest
from ds_xpu.runtime.programs import PROGRAMS

DEFAULT_TIMEOUT = 45
_LONGEST_TIMEOUT = 86_400
_LARGEST_FILE = 1 << 20
_LARGEST_COUNT = 1e15
_MULTIPLIERS = {"k": 1e3, "m": 1e6, "b": 1e9, "t": 1e12}


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv, argparse.Namespace(json=False, timeout=DEFAULT_TIMEOUT))
    try:
        with _cleaning_up_if_terminated(), _progress(arguments):
            report = _run(arguments)
    except UsageError as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    (render.print_json if arguments.json else render.print_text)(report)
    return 1 if report.first_failure else 0


def _run(arguments: argparse.Namespace) -> Report:
    if arguments.command and (arguments.selftest or arguments.build):
        raise UsageError(f"--selftest and --build do not go with {arguments.command}")
    if arguments.command == "explain":
        with _opened(arguments.file) as log:
            return explain(log)
    if arguments.command == "hostfile":
        return check_hostfile(_read(arguments.file), _name(arguments.file))
    if arguments.command == "config":
        job = _job(arguments)
        return check_config(_read(arguments.file), _name(arguments.file), job, arguments.timeout)
    if arguments.build:
        return build_kernels(PROGRAMS, arguments.timeout)
    machine = examine(arguments.timeout)
    return selftest(machine, arguments.timeout) if arguments.selftest else overview(machine)


def _parser() -> argparse.ArgumentParser:
    # Without defaults, so that a command's parser keeps what was given before the command.
    common = argparse.ArgumentParser(add_help=False, argument_default=argparse.SUPPRESS)
    common.add_argument("--json", action="store_true", help="print JSON")
    common.add_argument(
        "--timeout",
        type=_seconds,
        metavar="SECONDS",
        help=f"how long a probe may take (default {DEFAULT_TIMEOUT})",
    )
    parser = argparse.ArgumentParser(
        prog="ds_xpu_report",
        parents=[common],
        description="Find the first broken layer between this machine's Intel GPUs and DeepSpeed.",
        epilog="Exit status: 0 when fit to train, 1 when not, 2 for bad usage.",
    )
    parser.add_argument("--version", action="version", version=f"ds_xpu {__version__}")
    work = parser.add_mutually_exclusive_group()
    work.add_argument(
        "--selftest", action="store_true", help="also run every kernel and an all-reduce"
    )
    work.add_argument("--build", action="store_true", help="fill the kernel cache; needs no GPU")

    commands = parser.add_subparsers(dest="command", title="commands")
    for name, file, purpose in (
        ("explain", "LOG", "find known failures in a log"),
        ("config", "FILE", "check a DeepSpeed config"),
        ("hostfile", "FILE", "check a hostfile, contacting no host"),
    ):
        command = commands.add_parser(name, parents=[common], help=purpose, description=purpose)
        command.add_argument("file", metavar=file, help="a path, or - for standard input")
    config = commands.choices["config"]
    config.add_argument("--params", type=_count, help="the model's parameters, as in 7e9 or 7B")
    config.add_argument("--gpus", type=_count, help="devices in the whole job; a tile is a device")
    config.add_argument("--nodes", type=_count, help="nodes in the job")
    config.add_argument("--device", type=str.lower, choices=DEVICES, help="the GPU to fit into")
    return parser


def _job(arguments: argparse.Namespace) -> Job:
    job = Job(arguments.params, arguments.gpus, arguments.nodes, arguments.device)
    if job.device and not job.params:
        raise UsageError("--device needs --params, to know what must fit")
    if job.gpus and job.nodes and job.gpus % job.nodes:
        raise UsageError(
            f"--gpus counts the whole job, and {job.nodes} nodes cannot share {job.gpus}"
        )
    return job


def _count(text: str) -> int:
    multiplier = _MULTIPLIERS.get(text[-1:].lower())
    try:
        number = round(float(text[:-1]) * multiplier, 0) if multiplier else float(text)
    except ValueError:
        number = 0
    if not (1 <= number <= _LARGEST_COUNT and number % 1 == 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 1e15")
    return int(number)


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = 0
    if not 0 < seconds <= _LONGEST_TIMEOUT:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds, up to a day")
    return seconds


@contextmanager
def _opened(path: str) -> Iterator[BinaryIO]:
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as stream:
            yield stream
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error


def _name(path: str) -> str:
    """What to call the file in a command to paste."""
    return "FILE" if path == "-" else path


def _read(path: str) -> bytes:
    with _opened(path) as stream:
        content = stream.read(_LARGEST_FILE + 1)
    if len(content) > _LARGEST_FILE:
        raise UsageError(f"{path} is over the limit of 1 MiB; is it the right file?")
    return content


@contextmanager
def _cleaning_up_if_terminated() -> Iterator[None]:
    """Probes have sessions of their own, so only unwinding this process stops them."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextmanager
def _progress(arguments: argparse.Namespace) -> Iterator[None]:
    """A spinner, unless it would get in the way of a log that is being pasted."""
    is_wanted = sys.stderr.isatty() and getattr(arguments, "file", None) != "-"
    with Console(stderr=True).status("Checking") if is_wanted else nullcontext():
        yield
