"""ZeRO partitions of every awkward kind, for the tests of the kernels that take one."""

import torch
from hypothesis import strategies as st

from ds_xpu.ops.optimizers.partition import Partition
from tests.rigs.ops import FLOATS, Guarded, randn

FP32, FP16, BF16 = FLOATS
GRAD_SCALE = 0.25

# A size, and whether the piece is a tensor so far off alignment, or zeros.
_PIECE = st.tuples(
    st.sampled_from([0, 1, 2, 7, 128, 1000, 4096, 8193, 20001]), st.sampled_from([0, 0, 1, 3, None])
)
shapes = st.fixed_dictionaries(
    {
        "types": st.sampled_from(
            [(FP32, FP32), (FP32, FP16), (FP32, BF16), (BF16, BF16), (BF16, FP32)]
        ),
        "pieces": st.lists(_PIECE, max_size=6),
        "padding": st.sampled_from([0, 3, 300]),
        "weight_type": st.sampled_from([None, *FLOATS]),
        "offsets": st.tuples(st.sampled_from([0, 0, 2]), st.sampled_from([0, 2])),
    }
)


class Example:
    """`partition` is on the device. `master` and `gradient` are what it stands for, on the host."""

    def __init__(self, types, pieces, padding=0, weight_type=None, offsets=(0, 0)):
        self.dtype, grad_type = types
        self.guarded = Guarded()
        pieces = [(5, 0), *pieces]
        values = [
            randn(size, seed=seed, dtype=grad_type) * (offset is not None)
            for seed, (size, offset) in enumerate(pieces, 10)
        ]
        grads = [
            size if offset is None else self.guarded(piece, offset)
            for piece, (size, offset) in zip(values, pieces, strict=True)
        ]
        self.gradient = torch.cat([*values, torch.zeros(padding)]).float() * GRAD_SCALE
        self.size = len(self.gradient)
        self.master = randn(self.size, dtype=self.dtype)
        if weight_type and self.dtype == BF16:
            weight_type = BF16
        weight = weight_type and torch.zeros(self.size - padding, dtype=weight_type)
        weight = None if weight is None else self.guarded(weight, offsets[1])
        self.partition = Partition(self.guarded(self.master, offsets[0]), grads, GRAD_SCALE, weight)

    def assert_weight_is_the_master(self):
        master, _, _, weight = self.partition
        assert weight is None or torch.equal(weight, master[: len(weight)].to(weight.dtype))
        assert self.guarded.intact()


def assert_stored(actual, exact, slack=0.0):
    """As fp32 arithmetic gives it, or for bf16, one of the two neighbours of that."""
    step = torch.finfo(actual.dtype).eps
    actual = actual.cpu().double()
    nearest_allowed = actual.clamp(exact - slack, exact + slack)
    torch.testing.assert_close(actual, nearest_allowed, rtol=step + 1e-6, atol=1e-6)
