"""Reads the text that Intel's disassembler prints."""

import re
from typing import NamedTuple

# (W&~f0.1) cmp (16|M0) (lt)f0.1 null<1>:d r2.0<0;1,0>:d 1:w {I@2} // a comment
_INSTRUCTION = re.compile(
    r"""\s*(?:\((?P<unmasked>W)?&?(?P<predicate>[^)]*)\))?
        \s*(?P<opcode>\w+)(?:\.(?P<function>\w+))?
        \s*(?:\((?P<lanes>\d+)\|M(?P<first>\d+)\))?
        \s*(?:\((?P<condition>\w\w)\)(?P<flag>f\d\.\d))?
        (?P<operands>[^{/]*)(?P<options>\{.*?\})?\s*(?://(?P<comment>.*))?""",
    re.VERBOSE,
)


class Instruction(NamedTuple):
    unmasked: bool  # runs whichever lanes are active
    predicate: str
    opcode: str
    function: str
    lanes: range
    condition: str
    flag: str
    operands: list[str]
    options: str
    comment: str


class Assembly:
    def __init__(self, text: str) -> None:
        self.lines: list[str] = []
        self.labels: dict[str, int] = {}
        for line in filter(str.strip, text.splitlines()):
            if line.rstrip().endswith(":"):
                self.labels[line.strip(": ")] = len(self.lines)
            else:
                self.lines.append(line)

    def __getitem__(self, position: int) -> Instruction:
        match = _INSTRUCTION.fullmatch(self.lines[position])
        if not match:
            raise ValueError(f"this is no instruction: {self.lines[position]}")
        part = match.groupdict("")
        first = int(part["first"] or 0)
        return Instruction(
            bool(part["unmasked"]),
            part["predicate"],
            part["opcode"],
            part["function"],
            range(first, first + int(part["lanes"] or 1)),
            part["condition"],
            part["flag"],
            part["operands"].replace(", ", ",").split(),
            part["options"],
            part["comment"],
        )
