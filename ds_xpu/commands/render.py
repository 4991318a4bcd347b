"""A report as text, for people or for programs."""

import json
from dataclasses import asdict
from io import BytesIO, TextIOWrapper
from typing import Any

import rich.table
from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from ds_xpu import __version__
from ds_xpu.commands.findings import Check, Diagnosis, Report, Table, count
from ds_xpu.commands.redaction import redact

SCHEMA = 1
# Programs match on these, and they never quote anything.
_OUR_OWN = ("id", "first_failure", "status", "version")
_COLOURS = {"ok": "green", "warn": "yellow", "fail": "bold red", "skip": "dim"}
# In a pipe nothing is wrapped, so that grep finds a whole finding on one line.
_UNWRAPPED_WIDTH = 10_000
_MOST_ROWS = 500


def as_json(report: Report) -> str:
    failure = report.first_failure
    document = {
        "schema": SCHEMA,
        "version": __version__,
        "first_failure": failure.id if failure else None,
        "checks": [asdict(check) for check in report.checks],
        **{table.key: table.rows for table in report.tables},
        **report.fields,
    }
    return json.dumps(_redacted(document), indent=2) + "\n"


def as_text(report: Report) -> str:
    """In the width and colours of standard output."""
    screen = Console()
    console = Console(
        file=TextIOWrapper(BytesIO(), screen.encoding),
        width=screen.width if screen.is_terminal else _UNWRAPPED_WIDTH,
        force_terminal=screen.is_terminal,
        highlight=False,
    )
    with console.capture() as capture:
        _print_report(console, report)
    return capture.get()


def _print_report(console: Console, report: Report) -> None:
    failure = report.first_failure
    if failure:
        _print(console, Text(f"{failure.id}: {redact(failure.summary)}", _COLOURS["fail"]))
        _print_fix(console, failure, indent=0)
    else:
        warnings = sum(check.status == "warn" for check in report.checks)
        suffix = f" ({count(warnings, 'warning')})" if warnings else ""
        _print(console, _text(report.headline + suffix, "bold yellow" if warnings else "bold"))
    if report.checks and report.checks != [failure]:
        console.print()
        _print_checks(console, report)
    for table in report.tables:
        if table.rows:
            console.print()
            _print_table(console, table)
    for drawing in report.drawings:
        console.print()
        _print(console, drawing)


def _print_checks(console: Console, report: Report) -> None:
    id_width = max(len(check.id) for check in report.checks)
    for check in report.checks:
        row = rich.table.Table.grid(padding=(0, 2))
        row.add_column(width=4)
        row.add_column(width=id_width)
        row.add_column(overflow="fold")
        status = check.status.upper() if check.status == "fail" else check.status
        summary = _text(check.summary, "dim" if check.status == "skip" else "")
        row.add_row(Text(status, _COLOURS[check.status]), check.id, summary)
        _print(console, row)
        if check is not report.first_failure:
            _print_fix(console, check, indent=6)


def _print_fix(console: Console, check: Check, indent: int) -> None:
    causes = check.causes if isinstance(check, Diagnosis) else ()
    if not causes or check.fix != causes[0].fix:
        _print_advice(console, "Fix", check.fix, indent)
    if causes:
        console.print()
        _print(console, Padding.indent(Text("Possible causes, likeliest first:"), indent))
    for number, cause in enumerate(causes, 1):
        heading = Text.assemble(_text(f"{number}. {cause.summary} ", "bold"), cause.evidence)
        _print(console, Padding.indent(heading, indent))
        _print_advice(console, "Test", cause.test, indent + 3)
        _print_advice(console, "Fix", cause.fix, indent + 3)


def _print_advice(console: Console, label: str, advice: str, indent: int) -> None:
    for number, line in enumerate(advice.splitlines()):
        if line.startswith(" "):
            # A line break inside a command would spoil the paste.
            console.print(_text(" " * indent + line, "cyan"), soft_wrap=True)
        else:
            _print(console, Padding.indent(_text(line if number else f"{label}: {line}"), indent))


def _print_table(console: Console, table: Table) -> None:
    grid = rich.table.Table(box=None, pad_edge=False, header_style="underline")
    columns = [key for key in table.rows[0] if any(_cell(row[key]) for row in table.rows)]
    for key in columns:
        heading = key.replace("_gib", " (GiB)").replace("_gbps", " (GB/s)").replace("_", " ")
        grid.add_column(heading, overflow="fold")
    for row in table.rows[:_MOST_ROWS]:
        grid.add_row(*((Text if key in _OUR_OWN else _text)(_cell(row[key])) for key in columns))
    console.print(_text(table.title, "bold"))
    _print(console, grid)
    if table.rows[_MOST_ROWS:]:
        console.print(f"... and {len(table.rows) - _MOST_ROWS} more, which --json lists.")


def _print(console: Console, renderable: Any) -> None:
    """Print without the trailing blanks that rich pads its cells with."""
    for segments in console.render_lines(renderable, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line, soft_wrap=True)


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "" if value is None else str(value)


def _text(text: str, style: str = "") -> Text:
    return Text(redact(text), style)


def _redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: item if key in _OUR_OWN else _redacted(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_redacted(item) for item in value]
    return redact(value) if isinstance(value, str) else value
