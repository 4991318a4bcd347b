"""A bucket is one collective's worth of elements, in a row for each rank."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ds_xpu.ops.core.pieces import Piece

# Links reach their full rate far below this, and a larger bucket only takes memory.
LARGEST_BUCKET = 1 << 26
BUCKETS_ON_THE_WAY = 4  # to the host, with offload: as many as a large layer has


def bucket_size(configured: int, largest_parameter: int) -> int:
    """In elements. DeepSpeed too sends a large parameter whole, whatever the config says."""
    return int(min(max(configured, largest_parameter), LARGEST_BUCKET))


class Cut(NamedTuple):
    """A run of a flattened parameter's elements, or of padding if there is no parameter."""

    param: Any
    start: int
    stop: int

    def of(self, tensor: Tensor) -> Tensor:
        """Along the last dimension. Most cuts are whole, and slicing takes the host's time."""
        size = self.stop - self.start
        return tensor if size == tensor.shape[-1] else tensor.narrow(-1, self.start, size)


def pieces_of(row: list[Cut], grads: Mapping[Any, Tensor]) -> list[Piece]:
    """`grads` are flat. A parameter without one counts as zeros."""
    return [cut.of(grads[cut.param]) if cut.param in grads else cut.stop - cut.start for cut in row]
