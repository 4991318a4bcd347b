"""The tests of ZeRO on the oldest DeepSpeed. `test_other_versions.py` has the quickest of them."""

import pytest

from tests.upstream.test_other_versions import rerun_on_the_oldest_deepspeed


@pytest.mark.slow
def test_the_quick_tests_of_zero_pass():
    rerun_on_the_oldest_deepspeed("tests/zero")
