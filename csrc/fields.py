"""The types that a kernel's argument is declared with.

`kernels/NAME.py` declares structs as NamedTuples, and constants as annotated globals. Python packs
those structs, and C++ gets them from `NAME.declared.hpp`, which each build writes from that file.
"""

from typing import Annotated, NamedTuple, Protocol


class Scalar(NamedTuple):
    cpp_type: str
    struct_code: str
    is_address: bool = False


class Memory(Protocol):
    def data_ptr(self) -> int: ...


Int32 = Annotated[int, Scalar("int32_t", "i")]
Int64 = Annotated[int, Scalar("int64_t", "q")]
UInt32 = Annotated[int, Scalar("uint32_t", "I")]
UInt64 = Annotated[int, Scalar("uint64_t", "Q")]
Float = Annotated[float, Scalar("float", "f")]
# Give it the tensor, not its address: the argument then keeps the memory alive until the launch.
Address = Annotated[Memory | int | None, Scalar("uint64_t", "Q", is_address=True)]
