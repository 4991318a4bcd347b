"""What is known of failures, read from the TOML files beside this one.

A signature, in families/, is an error as it appears in a log. The report leads with the first one
found, so the files and their tables are in order: causes before their effects. Its keys are:

- `phrases`: see phrases.py;
- `summary`: what the error means;
- `fix` and `commands`: what to do. If left out, they are those of the likeliest cause;
- `causes`: where there are several, their names in causes.toml, likeliest first;
- `status = "warn"`: the job can go on after it;
- `lasting = true`: a warning that still matters when training goes on after it;
- `fatal_warning = true`: a failure even in a line that calls itself a warning;
- `vague = true`: reported only if no failure is found ahead of it, and never from a warning;
- `aftermath = true`: vague, and also less telling than any exception, known or not.
"""

import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from ds_xpu.commands.findings import Status, fix
from ds_xpu.report.explain.phrases import Phrase

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_HERE = Path(__file__).parent


@dataclass(frozen=True)
class Clue:
    """A fact about the job, which makes some causes likelier and others impossible."""

    id: str
    phrases: tuple[Phrase, ...]
    shows: str


@dataclass(frozen=True)
class KnownCause:
    """causes.toml explains the fields."""

    id: str
    summary: str
    test: str
    fix: str
    signs: tuple[str, ...]
    against: tuple[str, ...]
    needs_a_sign: bool
    needs_ranks: bool


@dataclass(frozen=True)
class Signature:
    id: str
    phrases: tuple[Phrase, ...]
    summary: str
    fix: str
    causes: tuple[KnownCause, ...]
    status: Status
    lasting: bool = False
    fatal_warning: bool = False
    vague: bool = False
    aftermath: bool = False


@cache
def signatures() -> tuple[Signature, ...]:
    causes = {name: _cause(name, entry) for name, entry in _read(_HERE / "causes.toml").items()}
    return tuple(
        Signature(
            id=f"log.{name}",
            phrases=tuple(map(Phrase, entry["phrases"])),
            summary=entry["summary"],
            fix=fix(entry.get("fix", ""), *entry.get("commands", [])),
            causes=tuple(causes[cause] for cause in entry.get("causes", [])),
            status=entry.get("status", "fail"),
            lasting=entry.get("lasting", False),
            fatal_warning=entry.get("fatal_warning", False),
            vague=entry.get("vague", entry.get("aftermath", False)),
            aftermath=entry.get("aftermath", False),
        )
        for path in sorted(_HERE.glob("families/*.toml"))
        for name, entry in _read(path).items()
    )


@cache
def clues() -> tuple[Clue, ...]:
    return tuple(
        Clue(name, tuple(map(Phrase, entry["phrases"])), entry["shows"])
        for name, entry in _read(_HERE / "clues.toml").items()
    )


def _cause(name: str, entry: dict[str, Any]) -> KnownCause:
    return KnownCause(
        id=name,
        summary=entry["summary"],
        test=fix(entry["test"], *entry.get("test_commands", [])),
        fix=fix(entry["fix"], *entry.get("commands", [])),
        signs=tuple(entry.get("signs", [])),
        against=tuple(entry.get("against", [])),
        needs_a_sign=entry.get("needs_a_sign", False),
        needs_ranks=entry.get("needs_ranks", False),
    )


def _read(path: Path) -> dict[str, Any]:
    return tomllib.loads(path.read_text("utf-8"))
