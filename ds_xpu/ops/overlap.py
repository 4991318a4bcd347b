"""Orders rows that share memory, as tied weights do. In one launch they would race."""

from collections import defaultdict

import numpy
from numpy.typing import NDArray


def in_turns(starts: NDArray, sizes: NDArray, written: list[bool]) -> list[list[int]]:
    """The rows of each launch, such that the result is that of updating one row after another.

    `starts` and `sizes` are in bytes, by column and row. `written` has a flag for each column.
    """
    count = starts.shape[1]
    used = numpy.flatnonzero(sizes)
    cells = used[starts.flat[used].argsort()]
    first_bytes = starts.flat[cells]
    ends = first_bytes + sizes.flat[cells]
    if (first_bytes[1:] >= ends[:-1]).all():
        return [list(range(count))]

    earlier_rivals = defaultdict(list)
    open_spans: list[tuple[int, int, int, int]] = []
    for cell, start, end in zip(cells.tolist(), first_bytes.tolist(), ends.tolist(), strict=True):
        column, row = divmod(cell, count)
        open_spans = [span for span in open_spans if span[1] > start]
        for other_start, other_end, other_column, other_row in open_spans:
            if not (written[column] or written[other_column]):
                continue
            if row != other_row:
                earlier_rivals[max(row, other_row)].append(min(row, other_row))
            elif (start, end) != (other_start, other_end):
                raise ValueError(f"the tensors of parameter {row} partly overlap one another")
        open_spans.append((start, end, column, row))

    turn_of: list[int] = []
    turns = defaultdict(list)
    for row in range(count):
        turn_of.append(max((turn_of[rival] + 1 for rival in earlier_rivals[row]), default=0))
        turns[turn_of[row]].append(row)
    return list(turns.values())
