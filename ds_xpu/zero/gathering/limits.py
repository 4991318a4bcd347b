"""What the config's limits allow to stay gathered. The planner asks this too."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

_SMALLEST_REDUCTION = 1 << 18


def is_reduced_alone(elements: int, is_gathered: bool) -> bool:
    """A small block with nothing to gather is reduced with the others like it, at the end."""
    return is_gathered or elements >= _SMALLEST_REDUCTION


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
        backward = list(dict.fromkeys(reversed(order)))
        for block, fetched_next in zip_longest(backward, backward[1:]):
            live = after + sizes[block] + (0 if fetched_next is None else sizes[fetched_next])
            # The later blocks run twice before a block's reuse. DeepSpeed keeps that much whatever
            # is live, and more when it prefetches. To let go sooner would send more than it does.
            has_room = self.prefetch and live <= self.most_live
            if (1 if has_room else 2) * after >= self.reuse_distance:
                break
            kept.add(block)
            after += sizes[block]
        return kept

    def kept_between_uses(self, size: int, model_size: int) -> bool:
        """For tied weights, which may be used at both ends of the model."""
        return model_size - size < self.reuse_distance and size <= self.most_live // 2
