"""python -m benchmarks.xe: each kernel's arithmetic on Intel's GPUs, against its memory traffic."""

import argparse
import re
from collections import Counter

from benchmarks.xe.cards import ALCHEMIST, BATTLEMAGE, CARDS, MAX
from benchmarks.xe.counting import UsesScratch, count
from ds_xpu.ops.core.cases import Case, all_cases

_CHIPS = [MAX, ALCHEMIST, BATTLEMAGE]
_PROJECTED_ELEMENTS = 1e8
_HEADINGS = [
    *("Case", "Bytes", "Load width", "Store width", "Instructions: Max, Arc A, Battlemage"),
    *(f"{card.name}: ms, arithmetic over memory" for card in CARDS),
]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.xe", description=__doc__)
    parser.add_argument("--only", type=re.compile, default="", help="a pattern of cases' names")
    chips = {chip.name: chip for chip in _CHIPS}
    parser.add_argument("--show", choices=chips, help="print what a thread executes on this chip")
    options = parser.parse_args()
    pattern = options.only
    if not (cases := [case for case in all_cases() if pattern.search(case.name)]):
        parser.error(f"no case's name matches {pattern.pattern!r}")
    if chip := chips.get(options.show):
        for case in cases:
            print(f"// {case.name}", *count(case, [chip])[1][chip].executed, sep="\n")
        return
    print("Bytes and instructions are for one element, and times for 10^8.\n")
    print(_line(_HEADINGS), _line(["---"] * len(_HEADINGS)), sep="\n")
    for case in cases:
        print(_line(_cells(case)), flush=True)


def _cells(case: Case) -> list[str]:
    try:
        moved, costs, _ = count(case, _CHIPS)
    except UsesScratch as error:
        return [case.name, str(error)]
    cells = [case.name, f"{moved:.3g}"]
    cells.append(_widths([cost.loaded for cost in costs.values()]))
    cells.append(_widths([cost.stored for cost in costs.values()]))
    cells.append(", ".join(f"{cost.instructions:.3g}" for cost in costs.values()))
    for card in CARDS:
        arithmetic = card.arithmetic_seconds(costs[card.chip].clocks)
        memory = card.memory_seconds(moved)
        milliseconds = max(arithmetic, memory) * _PROJECTED_ELEMENTS * 1e3
        cells.append(f"{milliseconds:.3g}, {arithmetic / memory:.2f}")
    return cells


def _widths(traffic: list[Counter[int]]) -> str:
    """The width that moves most bytes: once, or for each chip if they differ."""
    widths = [str(max(each, key=each.__getitem__, default="-")) for each in traffic]
    return ", ".join(widths if len(set(widths)) > 1 else widths[:1])


def _line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    main()
