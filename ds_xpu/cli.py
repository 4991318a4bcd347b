"""The command line. Exit status: 0 fit to train, 1 not, 2 bad usage."""

import argparse
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from rich.console import Console

from ds_xpu import __version__
from ds_xpu.commands import render
from ds_xpu.commands.findings import Report, UsageError
from ds_xpu.planner.config import command as config
from ds_xpu.planner.plan import command as plan
from ds_xpu.report import hostfile
from ds_xpu.report.build import build_kernels
from ds_xpu.report.explain import command as explain
from ds_xpu.report.machine import examine
from ds_xpu.report.overview import overview
from ds_xpu.report.selftest import selftest
from ds_xpu.runtime.programs import PROGRAMS

DEFAULT_TIMEOUT = 45
_LONGEST_TIMEOUT = 86_400


def main(argv: Sequence[str] | None = None) -> int:
    if sys.stderr is None:  # started with 2>&-
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    parser = _parser()
    arguments = parser.parse_args(argv, argparse.Namespace(json=False, timeout=DEFAULT_TIMEOUT))
    try:
        with _cleaning_up_if_terminated(), _progress(arguments):
            report = _run(arguments)
        _write(render.as_json(report) if arguments.json else render.as_text(report))
    except UsageError as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 1 if report.first_failure else 0


def _write(text: str) -> None:
    """A reader that has left, such as `head`, does not change the verdict."""
    if sys.stdout is None:
        return
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "replace").decode(encoding), end="", flush=True)
    except OSError as error:
        # Or Python would fail to flush it once more at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise UsageError(f"cannot write the report: {error.strerror}") from error


def _run(arguments: argparse.Namespace) -> Report:
    if arguments.command and (arguments.selftest or arguments.build):
        raise UsageError(f"--selftest and --build do not go with {arguments.command}")
    if arguments.command:
        return arguments.run(arguments)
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
    for command in (config.COMMAND, explain.COMMAND, plan.COMMAND, hostfile.COMMAND):
        subparser = commands.add_parser(
            command.name, parents=[common], help=command.purpose, description=command.purpose
        )
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = 0
    if not 0 < seconds <= _LONGEST_TIMEOUT:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds, up to a day")
    return seconds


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
