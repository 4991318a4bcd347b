"""What the config's limits allow to stay gathered. The planner asks this too."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class Limits(NamedTuple):
    """In elements."""

    prefetch: int
    most_live: int
    reuse_distance: int

    @classmethod
    def of(cls, zero: Any) -> "Limits":
        names = ("prefetch_bucket_size", "max_live_parameters", "max_reuse_distance")
        return cls(*(int(getattr(zero, name)) for name in names))

    def may_prefetch(self, now: int, later: int) -> bool:
        return self.prefetch > 0 and now + later <= self.most_live

    def kept_for_backward(self, order: Sequence[int], sizes: Sequence[int]) -> set[int]:
        """`order` has the blocks as the forward pass uses them. The last are wanted again first."""
        kept, after = set[int](), 0
        for block in dict.fromkeys(reversed(order)):
            is_near = 2 * after < self.reuse_distance
            if not is_near or after + sizes[block] > self.most_live // 2:
                break
            kept.add(block)
            after += sizes[block]
        return kept

    def kept_between_uses(self, size: int, model_size: int) -> bool:
        """For tied weights, which may be used at both ends of the model."""
        return model_size - size < self.reuse_distance and size <= self.most_live // 2
