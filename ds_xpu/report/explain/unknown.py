"""The last error that no signature knows: whose it is, and the step that would tell more."""

from ds_xpu.commands.findings import Status, fix
from ds_xpu.commands.redaction import redact_foreign
from ds_xpu.report.explain.blocks import Block, decoded
from ds_xpu.report.explain.catalog import Signature, signatures
from ds_xpu.report.explain.errors import Error
from ds_xpu.report.explain.origin import origin
from ds_xpu.report.explain.scan import Scan, Sighting, sighting

_LONGEST_QUOTE = 400
_DEATHS, _LINES_TO_DIE = {"log.crash", "log.killed"}, 100
_ANSWERS = {
    "ds_xpu": (
        "log.ds-xpu-error",
        "ds_xpu stopped the job",
        fix("Follow that message. If it names no remedy, check the machine:", "ds_xpu_report"),
    ),
    "deepspeed": (
        "log.deepspeed-error",
        "DeepSpeed stopped the job",
        fix(
            "See whether the config alone does that. If not, the cause is in the model or in how "
            "the script calls the engine:",
            "ds_xpu_report config ds_config.json",
        ),
    ),
}
_TRY_THE_CPU = fix(
    "Run the job on the CPU. If it fails there too, the cause is in the script or its packages; "
    "if not, run ds_xpu_report --selftest:",
    "DS_XPU_HOST_DEVICES=2 deepspeed train.py",
)
_LINES_OF_A_LIST = 5
_READ_ON = "Read the lines around it, in the output of the rank that stopped first."


def unexplained_error(found: Scan) -> Sighting | None:
    errors = [error for error in found.errors.values() if not _is_known(error, found)]
    exceptions = [error for error in errors if error.is_exception]
    # Programs also print "error:" and carry on, so such a line counts only if the job then died.
    died = {each.id for each in signatures() if each.aftermath} & found.sightings.keys()
    if not exceptions and not (errors and died == {"log.rank-failed"}):
        return None
    error = (exceptions or errors)[-1]
    message = decoded(error.text)
    text = redact_foreign(message)[:_LONGEST_QUOTE]

    package, place = origin(message, error.frame) or ("", error.frame)
    where = f", at {redact_foreign(place)}" if place else ""
    if package:
        check_id, who, advice = _ANSWERS[package]
        summary = f"{who}{where}: {text}"
    else:
        check_id, summary = "log.last-error", f"The last error is not a known one{where}: {text}"
        advice = _TRY_THE_CPU if error.is_exception else _READ_ON
    # The job lived on if it finished, or if it died only long afterwards.
    stale = any(found.sightings[each].line > error.line + _LINES_TO_DIE for each in died & _DEATHS)
    status: Status = "warn" if stale or found.finished_after(error.line) else "fail"
    signature = Signature(check_id, (), summary, advice, (), status, lasting=True)
    return Sighting(signature, status, error.line, text)


def _is_known(error: Error, found: Scan) -> bool:
    """Whether a signature fits its words, a line of its traceback, or a list that it opens."""
    named = (seen for seen in found.sightings.values() if not seen.signature.vague)
    listed = range(error.line, error.line + _LINES_OF_A_LIST * error.text.rstrip().endswith(b":"))
    lines = (seen.line for seen in named if seen.status == "fail")
    if any(line in error.traceback or line in listed for line in lines):
        return True
    block = Block(error.text)
    return any(sighting(each, block) for each in signatures() if each.status == "fail")
