from hypothesis import given

from ds_xpu.ops import partition_adam8bit
from ds_xpu.ops.factors import adam_factors
from tests.ops.test_adam import HYPER
from tests.ops.test_adam8bit import assert_stepped, some_moments
from tests.rigs.ops import seeded
from tests.rigs.partitions import Example, shapes


@seeded
@given(shape=shapes)
def test_matches_float64(running, shape):
    example = Example(**shape)
    coded, moments = some_moments(example.size, seed=1)
    coded = list(map(example.guarded, coded))
    factors = adam_factors(**HYPER, weight_decay=0.1)
    with running("partition_adam8bit"):
        partition_adam8bit.update(example.partition, *coded, factors, seed=3)
    before = [example.master, example.gradient, *moments]
    assert_stepped(example.partition.master, coded, before, weight_decay=0.1)
    example.assert_weight_is_the_master()
