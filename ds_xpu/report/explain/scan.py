"""One pass over a log, for its signatures, its clues and its last errors."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from ds_xpu.commands.findings import Status
from ds_xpu.report.explain.blocks import Block, is_remark
from ds_xpu.report.explain.catalog import Signature, clues, signatures
from ds_xpu.report.explain.errors import Error, find_errors
from ds_xpu.report.explain.phrases import quote

_ERRORS_KEPT = 32


@dataclass(frozen=True)
class Sighting:
    signature: Signature
    status: Status
    line: int
    text: str


@dataclass
class Scan:
    sightings: dict[str, Sighting] = field(default_factory=dict)
    clue_lines: dict[str, int] = field(default_factory=dict)
    # The latest of each kind, oldest first: every rank repeats one error with its own numbers.
    errors: dict[frozenset[bytes], Error] = field(default_factory=dict)

    def finished_after(self, line: int) -> bool:
        """Whether training came to its end, with no trouble from then on."""
        troubles = [error.line for error in self.errors.values()]
        troubles += (seen.line for seen in self.sightings.values() if seen.status == "fail")
        return self.clue_lines.get("finished", 0) > max([line, *troubles])


def scan(blocks: Iterable[Block]) -> Scan:
    found = Scan()
    for block in blocks:
        _add_sightings(found.sightings, block)
        _add_clues(found.clue_lines, block)
        _add_errors(found.errors, block)
    return found


def sighting(signature: Signature, block: Block) -> Sighting | None:
    """The first in the block, where one in an error comes before any in a warning."""
    candidates = []
    for phrase in signature.phrases:
        first_remark = None
        for match in phrase.matches(block):
            if signature.fatal_warning or not is_remark(block.before(match.start())):
                candidates.append((signature.status, match))
                break
            first_remark = first_remark or match
            if signature.status == "warn":
                break
        if first_remark and not signature.vague:
            candidates.append(("warn", first_remark))
    if not candidates:
        return None
    status, match = min(candidates, key=lambda each: (each[0] == "warn", each[1].start()))
    return Sighting(signature, status, block.line_number(match.start()), quote(block, match))


def _add_sightings(sightings: dict[str, Sighting], block: Block) -> None:
    for signature in signatures():
        earlier = sightings.get(signature.id)
        if earlier and earlier.status == signature.status:
            continue
        seen = sighting(signature, block)
        if seen and (earlier is None or seen.status == "fail"):
            sightings[signature.id] = seen


def _add_clues(lines: dict[str, int], block: Block) -> None:
    for clue in clues():
        if clue.id not in lines:
            firsts = filter(None, (next(phrase.matches(block), None) for phrase in clue.phrases))
            if starts := [match.start() for match in firsts]:
                lines[clue.id] = block.line_number(min(starts))


def _add_errors(errors: dict[frozenset[bytes], Error], block: Block) -> None:
    for error in find_errors(block):
        kind = Block(error.text).words
        earlier = errors.pop(kind, None)
        if earlier and earlier.frame:
            # Signatures are sighted in the first traceback, and a later one may have lost its top.
            error = replace(earlier, line=error.line, frame=error.frame or earlier.frame)
        errors[kind] = error
        if len(errors) > _ERRORS_KEPT:
            del errors[next(iter(errors))]
