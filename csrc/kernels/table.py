"""The list of tensors that table.hpp cuts into chunks."""

from typing import NamedTuple

from ds_xpu.csrc.fields import Address, Int32, Int64


class Table(NamedTuple):
    """Each kernel declares its own `Row`, of 64-bit fields: the table's columns.

    A lone row travels in the argument. Several lie in device memory, because an argument that is
    indexed at run time is copied to scratch memory on Xe.
    """

    cells: Address  # each row's first chunk, then each row's size, then the rows
    lone_size: Int64
    rows: Int32
    chunk_size: Int32
