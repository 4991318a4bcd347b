"""Prints the table of what works, for docs/training.md."""

from itertools import groupby

from tests.training.matrix.cases import CASES

STAGES = range(4)


def table():
    rows = [["Feature", *(f"ZeRO-{stage}" for stage in STAGES)], ["---"] * 5]
    for feature, group in groupby(CASES, key=lambda case: case.feature):
        cases = list(group)
        cells = [", ".join(case.dtype for case in cases if case.stage == stage) for stage in STAGES]
        rows.append([feature, *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(table())
