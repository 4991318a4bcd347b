"""`ds_xpu_report explain`: what a log says went wrong, and how sure that is."""

from dataclasses import replace
from io import BytesIO
from typing import BinaryIO

from ds_xpu.commands.findings import Diagnosis, Report, Table, count, fix
from ds_xpu.report.explain.blocks import BLOCK_SIZE, read_blocks
from ds_xpu.report.explain.catalog import signatures
from ds_xpu.report.explain.ranking import rank_causes
from ds_xpu.report.explain.scan import Scan, Sighting, scan
from ds_xpu.report.explain.unknown import unexplained_error

__all__ = ["BLOCK_SIZE", "explain", "recognise", "signatures"]
_HEADLINE = "No known failure found."


def explain(log: BinaryIO) -> Report:
    found = scan(read_blocks(log))
    sightings = _worth_reporting(found)
    checks = [_diagnose(seen, found) for seen in sightings]
    rows = [{"id": seen.signature.id, "line": seen.line, "text": seen.text} for seen in sightings]
    if not checks:
        advice = fix(
            "If the job hung, this shows where, for the id of any rank's process:",
            "py-spy dump --native --pid PID",
        )
        summary = "This log holds no error and no known failure."
        checks = [Diagnosis("log.unknown", "skip", summary, advice)]
    return Report(list(checks), _HEADLINE, [Table("matches", "Seen at", rows)])


def recognise(error: str) -> Diagnosis | None:
    """The known failure behind an error message, if there is one."""
    found = scan(read_blocks(BytesIO(error.encode(errors="replace"))))
    known = (seen for seen in _in_order(found) if not seen.signature.vague)
    return next((_diagnose(seen, found) for seen in known if seen.status == "fail"), None)


def _in_order(found: Scan) -> list[Sighting]:
    return [found.sightings[each.id] for each in signatures() if each.id in found.sightings]


def _worth_reporting(found: Scan) -> list[Sighting]:
    """Known errors, then any other, then their aftermath. Failures lead."""
    ordered = []
    for seen in _in_order(found):
        outlived = not seen.signature.fatal_warning and found.finished_after(seen.line)
        ordered.append(replace(seen, status="warn") if outlived else seen)
    if unknown := unexplained_error(found):
        ordered.append(unknown)
    kept: list[Sighting] = []
    for seen in sorted(ordered, key=lambda seen: seen.signature.aftermath):
        if not any(earlier.status == "fail" for earlier in kept):
            kept.append(seen)
        elif seen is unknown:
            kept.append(replace(seen, status="warn"))
        elif not seen.signature.vague:
            kept.append(seen)
    if not any(seen.status == "fail" for seen in kept):
        went_on = max(found.clue_lines.get(clue, 0) for clue in ("trained", "finished"))
        return [seen for seen in kept if seen.signature.lasting or seen.line >= went_on]
    return sorted(kept, key=lambda seen: seen.status != "fail")


def _diagnose(seen: Sighting, found: Scan) -> Diagnosis:
    signature = seen.signature
    causes = rank_causes(signature, found.clue_lines)
    summary, advice = signature.summary, signature.fix
    if seen.status != signature.status and signature.phrases:
        summary += " The job may have gone on after it."
    if causes and not advice:
        advice = causes[0].fix
        summary += f" The likeliest of {count(len(causes), 'cause')}: {causes[0].summary}"
    return Diagnosis(signature.id, seen.status, summary, advice, causes)
