"""Check a hostfile line by line, as DeepSpeed would read it. No host is contacted."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from io import StringIO
from itertools import islice

from ds_xpu.commands.arguments import Command, add_file_argument, file_name, read_file
from ds_xpu.commands.findings import Check, Report, Table, count, fix
from ds_xpu.commands.text_file import check_encoding

# DeepSpeed's own pattern. Its parser stops at the first fault and gives no line number, and
# importing it takes seconds, so a test holds the two together instead.
_ENTRY = re.compile(r"(\S+)\s+slots=(\d+)")
_INTENDED_ENTRY = re.compile(
    r"([\w.@-]+?)(?:[\s:,;]+(?:(?:slots?|gpus?|cpus?)\s*[=:]?\s*)?[\"']?(\d+)[\"']?)?\s*(?:#.*)?",
    re.IGNORECASE,
)
_HOST = re.compile(r"(?:[\w.-]+@)?[\w:][\w.:%-]*", re.ASCII)
_HARMLESS_ENDING = re.compile(r"(?:\s+max[_-]slots=\d+)?\s*(?:#.*)?")
_LOOPBACK = re.compile(r"localhost|127\.[\d.]+|::1", re.IGNORECASE)
_LONGEST_ENTRY = 400  # a host's name has at most 253 characters
_MOST_FAULTS = 50


@dataclass(frozen=True)
class Entry:
    line: int
    host: str
    slots: int
    ending: str


def check_hostfile(content: bytes, path: str) -> Report:
    if unreadable := check_encoding("hostfile.encoding", content, path):
        return Report([unreadable], "", [Table("hosts", "Hosts", [])])

    checks: list[Check] = []
    entries: list[Entry] = []
    for number, raw_line in enumerate(StringIO(content.decode("utf-8-sig"), newline=None), 1):
        if sum(check.status == "fail" for check in checks) >= _MOST_FAULTS:
            summary = f"line {number}: not read, nor the rest, after {_MOST_FAULTS} faults."
            checks.append(Check("hostfile.syntax", "fail", summary, "Is it the right file?"))
            break
        line = raw_line.strip()
        if not line or line.startswith("#"):
            continue
        if len(line.partition("#")[0]) > _LONGEST_ENTRY:
            summary = f"line {number}: at {len(line)} characters, it is too long for HOST slots=N."
            checks.append(Check("hostfile.syntax", "fail", summary, "Write a line for each host."))
            continue
        line = line[:_LONGEST_ENTRY]  # only a comment is cut
        if match := _ENTRY.match(line):
            entries.append(Entry(number, match[1], int(match[2]), line[match.end() :]))
            # A warning on every line must not hide a later failure, nor fill the screen.
            has_room = len(checks) < _MOST_FAULTS
            checks += (c for c in _check_entry(entries[-1]) if has_room or c.status == "fail")
        else:
            checks.append(_bad_line(number, line))
    checks += islice(_check_duplicates(entries), _MOST_FAULTS)
    checks += _check_together(entries)

    size = f"{count(len(entries), 'host')}, {count(sum(e.slots for e in entries), 'slot')}"
    if not entries and not any(check.id == "hostfile.syntax" for check in checks):
        advice = fix("Write a line for each host, with its number of devices:", "node1 slots=4")
        checks.append(Check("hostfile.hosts", "fail", "No host is listed.", advice))
    elif not any(check.status == "fail" for check in checks):
        checks.append(Check("hostfile.hosts", "ok", size))
    rows = [{"line": entry.line, "host": entry.host, "slots": entry.slots} for entry in entries]
    return Report(checks, "DeepSpeed can use this hostfile.", [Table("hosts", "Hosts", rows)])


def _bad_line(number: int, line: str) -> Check:
    intended = _INTENDED_ENTRY.fullmatch(" ".join(line.split()))
    if intended and intended[2]:
        advice = fix("Write it as:", f"{intended[1]} slots={intended[2]}")
    else:
        host = intended[1] if intended else "node1"
        advice = fix("Give the host and its number of devices, as in:", f"{host} slots=4")
    summary = f"line {number}: DeepSpeed refuses {line!a}, which is not HOST slots=N."
    return Check("hostfile.syntax", "fail", summary, advice)


def _check_entry(entry: Entry) -> Iterator[Check]:
    where = f"line {entry.line}"
    if "[" in entry.host:
        advice = fix(
            "Write a line for each host. With Slurm:",
            f"scontrol show hostnames {shlex.quote(entry.host)} | sed 's/$/ slots={entry.slots}/'",
        )
        summary = f"{where}: DeepSpeed takes {entry.host!a} for one host; it expands no ranges."
        yield Check("hostfile.name", "fail", summary, advice)
    elif not _HOST.fullmatch(entry.host) or entry.host.count(":") == 1:
        summary = f"{where}: {entry.host!a} is not a host's name or address."
        advice = "Retype the name alone. A port goes in deepspeed's --ssh_port."
        yield Check("hostfile.name", "fail", summary, advice)

    if entry.slots == 0:
        summary = f"{where}: slots=0 leaves DeepSpeed a node with no ranks."
        yield Check("hostfile.slots", "fail", summary, "Give its number of devices, or remove it.")
    elif not _HARMLESS_ENDING.fullmatch(entry.ending):
        changes_meaning = not entry.ending[0].isspace() or "slots=" in entry.ending.split("#")[0]
        yield Check(
            "hostfile.slots",
            "fail" if changes_meaning else "warn",
            f"{where}: DeepSpeed reads slots={entry.slots} and ignores {entry.ending.strip()!a}.",
            fix(
                "Keep to one host and one whole number a line:", f"{entry.host} slots={entry.slots}"
            ),
        )


def _check_duplicates(entries: list[Entry]) -> Iterator[Check]:
    first_entries: dict[str, Entry] = {}
    for entry in entries:
        first = first_entries.setdefault(entry.host.lower(), entry)
        if first is not entry:
            effect = "refuses that" if first.host == entry.host else "would start it twice"
            summary = (
                f"line {entry.line}: {entry.host} is on line {first.line} too; DeepSpeed {effect}."
            )
            yield Check("hostfile.duplicate", "fail", summary, "Keep one line, with all its slots.")


def _check_together(entries: list[Entry]) -> Iterator[Check]:
    used = [entry for entry in entries if entry.slots]
    if odd := next((entry for entry in used if entry.slots != used[0].slots), None):
        yield Check(
            "hostfile.uneven",
            "warn",
            f"line {odd.line}: {odd.host} has {count(odd.slots, 'slot')}, but {used[0].host} has "
            f"{used[0].slots}. ZeRO++ and the MPI launchers assume equal nodes.",
            "Give every host the same number of slots.",
        )
    local = [entry for entry in entries if _LOOPBACK.fullmatch(entry.host)]
    if local and len(local) < len(entries):
        yield Check(
            "hostfile.loopback",
            "warn",
            f"line {local[0].line}: {local[0].host} means a different machine on every host.",
            "Use a name by which the other hosts can reach it.",
        )


COMMAND = Command(
    "hostfile",
    "check a hostfile, contacting no host",
    add_file_argument,
    lambda arguments: check_hostfile(read_file(arguments.file), file_name(arguments.file)),
)
