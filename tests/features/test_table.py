"""docs/features.md against the tests and the ops that there are."""

import re

from ds_xpu.op_builder.support import OPS
from tests.rigs.tools import REPO

LINES = (REPO / "docs/features.md").read_text().splitlines()
ROWS = [[cell.strip() for cell in line.split("|")[1:-1]] for line in LINES if line[:2] == "| "][1:]


def test_a_tested_feature_names_a_test_and_an_unavailable_one_an_alternative():
    assert {state for _, state, _ in ROWS} == {"tested", "untested", "unavailable"}
    for feature, state, detail in ROWS:
        assert detail or state == "untested", feature
        if state == "tested":
            assert (REPO / "tests" / re.findall(r"`(\S+\.py)`", detail)[0]).is_file(), feature


def test_the_ops_listed_as_unavailable_are_those_that_are():
    lacking = " ".join(feature for feature, state, _ in ROWS if state == "unavailable")
    listed = {op.name for op in OPS.values() if f"`{op.name}`" in lacking}
    assert listed == {op.name for op in OPS.values() if op.provider == "unavailable"}
