"""An optimizer's tensors, checked to match: a row for each parameter, a column for each role."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from ds_xpu.ops import table
from ds_xpu.ops.checks import FLOAT_NAMES, check_has_memory, check_pairs_with, check_tensor
from ds_xpu.ops.overlap import in_turns
from ds_xpu.ops.snapshot import layout_check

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
        self._same_layout = layout_check(every)
        self._addresses: list[int] = []
        self._planned_for: object = None
        self._locate(every)

    def describe(self, every: list[Tensor]) -> bool:
        """Whether these, column after column, pass as the first did. They may lie elsewhere."""
        if not self._same_layout(*every):
            return False
        self._locate(every)
        return True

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

    def _locate(self, every: list[Tensor]) -> None:
        addresses = list(map(Tensor.data_ptr, every))
        if addresses == self._addresses:
            return
        starts = self._by_column(addresses)
        if not starts.all():
            for at, tensor in enumerate(every):
                column, row = divmod(at, self.count)
                check_has_memory(f"{self.columns[column].name}s[{row}]", tensor)
        self._turns = in_turns(starts, self._bytes, [column.written for column in self.columns])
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
    tell_autograd: bool = True,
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
    if rows is None or not rows.describe(every):
        rows = Rows(columns, lists)
        if any(map(Tensor.is_neg, every)):
            return _update_negated(columns, lists, update)
    update(rows, lists)
    if tell_autograd:  # so that it notices a backward pass through weights that have since changed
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
