"""Put an error's causes in order, by what the rest of the log shows."""

from collections.abc import Mapping

from ds_xpu.commands.findings import Cause
from ds_xpu.report.explain.catalog import Signature, clues

_SIGNS_OF_RANKS = ("several-ranks", "collective")
_NO_RANKS_SEEN = "This needs several ranks, and the log does not show any."
# Not to the end, since an excerpt of a log can simply lack them.
_PLACES_LOST_WITHOUT_RANKS = 1.5


def rank_causes(signature: Signature, clue_lines: Mapping[str, int]) -> tuple[Cause, ...]:
    """Those with the most signs come first. Otherwise the signature's order stands."""
    alone = "one-rank" in clue_lines and "several-ranks" not in clue_lines
    ranks = [clue for clue in _SIGNS_OF_RANKS if clue in clue_lines][:1]
    shown = {clue.id: clue.shows for clue in clues()}

    ranked = []
    for place, cause in enumerate(signature.causes):
        signs = [sign for sign in cause.signs if sign in clue_lines]
        ruled_out = (cause.needs_ranks and alone) or clue_lines.keys() & cause.against
        if ruled_out or (cause.needs_a_sign and not signs):
            continue
        lacks_ranks = cause.needs_ranks and not ranks
        seen = dict.fromkeys(signs + ranks * cause.needs_ranks)
        facts = " and ".join(f"{shown[clue]} (line {clue_lines[clue]})" for clue in seen)
        evidence = f"The log shows {facts}." if facts else _NO_RANKS_SEEN * lacks_ranks
        order = (-len(signs), place + _PLACES_LOST_WITHOUT_RANKS * lacks_ranks)
        ranked.append((order, Cause(cause.id, cause.summary, evidence, cause.test, cause.fix)))
    return tuple(cause for _, cause in sorted(ranked, key=lambda each: each[0]))
