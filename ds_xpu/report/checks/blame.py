"""Tell faults from their consequences, so that the report leads with something to fix."""

from dataclasses import dataclass, replace

from ds_xpu.commands.children import Outcome
from ds_xpu.commands.findings import Check
from ds_xpu.report.explain import recognise

_CAUSES_NAMED = 3


@dataclass(frozen=True)
class Symptom(Check):
    """A finding that another check may explain.

    It is set aside if one of `causes` or `suspects` fails. Failing that, a warning among `suspects`
    is taken for the cause, and is made as grave as the symptom.
    """

    causes: tuple[str, ...] = ()
    suspects: tuple[str, ...] = ()


@dataclass(frozen=True)
class Culprit(Check):
    """A failure that accounts for the complaints of the checks in `explains`."""

    explains: tuple[str, ...] = ()


def is_known_as(error: str, *ids: str) -> bool:
    """Another program's errors have only their words, and `explain` is what knows those."""
    known = recognise(error)
    return known is not None and known.id in ids


def known_fix(outcome: Outcome, otherwise: str) -> str:
    """The fix that `explain` has for the probe's last words, unless that is to run this report."""
    known = recognise(f"{outcome.problem}\n{outcome.output}")
    if known is None or "  ds_xpu_report" in known.fix.splitlines():
        return otherwise
    if not known.causes:
        return f"{known.summary} {known.fix}"
    return "\n".join(
        f"{'Or: ' if number else 'The likeliest cause: '}{cause.summary} {cause.fix}"
        for number, cause in enumerate(known.causes[:_CAUSES_NAMED])
    )


def assign_blame(checks: list[Check]) -> list[Check]:
    by_id = {check.id: check for check in checks}
    failed = {check.id for check in checks if check.status == "fail"}
    blamed: dict[str, str] = {}

    for check in checks:
        if not isinstance(check, Symptom):
            continue
        warned = [
            other
            for other in check.suspects
            if other in by_id and by_id[other].status == "warn" and other not in blamed
        ]
        failing = [other for other in (*check.causes, *check.suspects) if other in failed]
        if warned and not failing and check.status == "fail":
            suspect = by_id[warned[0]]
            summary = f"{suspect.summary} That is the likely cause of this: {check.summary}"
            by_id[suspect.id] = replace(suspect, status="fail", summary=summary)
            failed.add(suspect.id)
        if failing or warned:
            blamed[check.id] = (failing or warned)[0]

    for check in checks:
        for other in check.explains if isinstance(check, Culprit) else ():
            if other in by_id and by_id[other].status in ("warn", "fail"):
                blamed.setdefault(other, check.id)

    def root_cause(check_id: str) -> str:
        return root_cause(blamed[check_id]) if check_id in blamed else check_id

    return [
        Check(check.id, "skip", f"Waits on {root_cause(check.id)}.")
        if check.id in blamed
        else Check(check.id, check.status, check.summary, check.fix)
        for check in by_id.values()
    ]
