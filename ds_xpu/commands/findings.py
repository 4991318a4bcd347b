"""What every form of the command produces."""

from dataclasses import dataclass, field
from typing import Any, Literal

from rich.console import RenderableType

Status = Literal["ok", "warn", "fail", "skip"]
GIB = 2**30


class UsageError(Exception):
    """The command cannot be carried out as given."""


@dataclass(frozen=True)
class Check:
    id: str
    status: Status
    summary: str
    fix: str = ""


@dataclass(frozen=True)
class Cause:
    """One of the causes that an error can have."""

    id: str
    summary: str
    evidence: str
    test: str
    fix: str


@dataclass(frozen=True)
class Diagnosis(Check):
    """A finding in a log. Where it can have several causes, they are listed, likeliest first."""

    causes: tuple[Cause, ...] = ()


@dataclass(frozen=True)
class Table:
    """Rows of plain values. `key` names the table in JSON."""

    key: str
    title: str
    rows: list[dict[str, Any]]


@dataclass(frozen=True)
class Report:
    """Checks in the order of their causes, and the headline for when none of them fails."""

    checks: list[Check]
    headline: str
    tables: list[Table] = field(default_factory=list)
    fields: dict[str, Any] = field(default_factory=dict)  # more of the JSON; not in the text
    drawings: list[RenderableType] = field(default_factory=list)  # end the text; not in the JSON

    @property
    def first_failure(self) -> Check | None:
        return next((check for check in self.checks if check.status == "fail"), None)


def fix(advice: str, *commands: str) -> str:
    """A sentence, then lines to paste. The indent is what marks those lines."""
    return "\n  ".join([advice, *commands])


def gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
