"""An optimizer's tensors, checked to match: a row for each parameter, a column for each role."""

import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from ds_xpu.ops.core import table
from ds_xpu.ops.core.checks import FLOAT_NAMES, check_has_memory, check_pairs_with, check_tensor

Lists = Sequence[Sequence[Tensor]]

# Spreads the cost of searching a table for the chunk's place.
_SEARCHING_PACKS_PER_ITEM = 4


class Column(NamedTuple):
    name: str  # its field in the kernel's Row
    written: bool = True
    # Raises unless a tensor suits its parameter. By default, the two must be alike.
    check: Callable[[str, Tensor, Tensor], None] | None = None


PARAM, GRAD = Column("param"), Column("grad", written=False)


class Rows:
    """What is known of the lists, parameters first. It holds no tensor, so it can be kept."""

    def __init__(self, columns: Sequence[Column], lists: Lists) -> None:
        self.columns, params = columns, lists[0]
        check_tensor("params[0]", params[0], FLOAT_NAMES)
        self.count, self.dtype, self.device = len(params), params[0].dtype, params[0].device
        for column, tensors in zip(columns, lists, strict=True):
            for index, (tensor, param) in enumerate(zip(tensors, params, strict=True)):
                (column.check or self._check_alike)(f"{column.name}s[{index}]", tensor, param)
        every = list(chain(*lists))
        self._sizes = numpy.array(list(map(Tensor.numel, params)), dtype=numpy.uint64)
        self._bytes = self._by_column([tensor.nbytes for tensor in every])
        self.has_layout = layout_check(every)
        self._addresses: list[int] = []
        self._planned_for: object = None
        self.locate(every)

    def chunks(
        self, row_type: Any, packs_per_item: int, **others: Sequence[int]
    ) -> list[table.Chunks]:
        """A plan for each launch. `others` are the fields of `row_type` that are not tensors."""
        wanted = (table.current_stream(self.device), others)
        if wanted != self._planned_for:
            columns = row_type(
                **{column.name: self._starts[at] for at, column in enumerate(self.columns)},
                **{name: numpy.array(values, numpy.uint64) for name, values in others.items()},
            )
            self._chunks = [self._plan(columns, rows, packs_per_item) for rows in self._turns]
            self._planned_for = wanted
        return self._chunks

    def _plan(self, columns: Any, rows: list[int], packs_per_item: int) -> table.Chunks:
        if len(rows) > 1:
            packs_per_item = max(packs_per_item, _SEARCHING_PACKS_PER_ITEM)
        chunk = table.chunk_size(self.device, self.dtype, packs_per_item)
        picked = numpy.array(rows)
        chosen = columns._make(column[picked] for column in columns)
        return table.plan_table(self.device, chunk, self._sizes[picked], chosen)

    def locate(self, every: list[Tensor]) -> None:
        """Takes the addresses of these tensors, given column after column."""
        addresses = list(map(Tensor.data_ptr, every))
        if addresses == self._addresses:
            return
        starts = self._by_column(addresses)
        if not starts.all():
            for at, tensor in enumerate(every):
                column, row = divmod(at, self.count)
                check_has_memory(f"{self.columns[column].name}s[{row}]", tensor)
        self._turns = _in_turns(starts, self._bytes, [column.written for column in self.columns])
        self._addresses, self._starts = addresses, starts
        self._planned_for = None

    def _by_column(self, values: list[int]) -> Any:
        return numpy.array(values, dtype=numpy.uint64).reshape(len(self.columns), -1)

    def _check_alike(self, name: str, tensor: Tensor, param: Tensor) -> None:
        check_tensor(name, tensor, [self.dtype], self.device)
        check_pairs_with(name, tensor, param)


_KEPT_PLANS = 256
_kept: OrderedDict[Hashable, Rows] = OrderedDict()


def update_rows(
    columns: Sequence[Column],
    lists: Lists,
    update: Callable[[Rows, Lists], None],
) -> None:
    """Calls `update` on checked lists. A caller that steps the same tensors again pays less."""
    params = lists[0]
    if any(len(tensors) != len(params) for tensors in lists):
        lengths = [f"{len(lists[at])} {column.name}s" for at, column in enumerate(columns)]
        raise ValueError(f"the lists must be equally long, but there are {', '.join(lengths)}")
    if not params:
        return
    check_tensor("params[0]", params[0], FLOAT_NAMES)
    key = (columns, len(params), params[0].data_ptr())
    every = list(chain(*lists))
    # Taken out while it is in use, so that no other thread changes it.
    rows = _kept.pop(key, None)
    if rows is None or not rows.has_layout(*every):
        rows = Rows(columns, lists)
        if any(map(Tensor.is_neg, every)):
            return _update_negated(columns, lists, update)
    rows.locate(every)
    update(rows, lists)
    # Lets autograd notice a backward pass through weights that have since changed.
    torch.autograd.graph.increment_version(params)
    _kept[key] = rows
    if len(_kept) > _KEPT_PLANS:
        _kept.popitem(last=False)


@torch.no_grad()
def _update_negated(
    columns: Sequence[Column], lists: Lists, update: Callable[[Rows, Lists], None]
) -> None:
    """torch may negate a view by a flag, which a kernel cannot see."""
    resolved = [[tensor.resolve_neg() for tensor in tensors] for tensors in lists]
    update_rows(columns, resolved, update)
    for column, tensors, results in zip(columns, lists, resolved, strict=True):
        for tensor, result in zip(tensors, results, strict=True):
            if column.written and tensor.is_neg():
                tensor.copy_(result)


def layout_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A function of as many tensors: do they have these types, devices, sizes and strides?

    It holds no tensor. One loop in C++ takes a fifth of the time that Python would to ask.
    """
    try:
        guards = torch._C._dynamo.guards.TensorGuards
        return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except (AttributeError, TypeError) as error:
        warnings.warn(
            f"ds_xpu cannot keep launch plans with torch {torch.__version__} ({error}), so steps "
            "over many tensors take more host time.",
            stacklevel=1,
        )
        return lambda *_: False


def _in_turns(starts: NDArray, sizes: NDArray, written: list[bool]) -> list[list[int]]:
    """The rows of each launch, such that the result is that of updating one row after another.

    Rows that share memory, as tied weights do, would race in one launch.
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
