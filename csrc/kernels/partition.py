"""A flat run of master weights, as partition.hpp takes it."""

from typing import NamedTuple

from ds_xpu.csrc.fields import Address, Float, Int32, Int64

# The type of the model's own copy of the weights.
FP32_COPY: Int32 = 0
FP16_COPY: Int32 = 1
BF16_COPY: Int32 = 2


class Flat(NamedTuple):
    size: Int64
    # Where each piece of the gradient starts, then where the last ends, then each one's address.
    # Address 0 stands for zeros. The last piece is zeros that never end.
    pieces: Address
    copy: Address
    copy_size: Int64
    copy_type: Int32
    piece_count: Int32
    chunk_size: Int32
    grad_scale: Float
