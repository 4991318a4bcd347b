"""docs/features.md against the tests and the ops that there are."""

import re

import pytest

from ds_xpu.op_builder.support import OPS
from tests.rigs.tools import REPO

LINES = (REPO / "docs/features.md").read_text().splitlines()
ROWS = [[cell.strip() for cell in line.split("|")[1:-1]] for line in LINES if line[:2] == "| "][1:]


def test_an_unavailable_feature_has_an_alternative():
    assert {state for _, state, _ in ROWS} == {"tested", "untested", "unavailable"}
    assert all(detail for _, state, detail in ROWS if state == "unavailable")


@pytest.mark.parametrize(("feature", "detail"), [(f, d) for f, s, d in ROWS if s == "tested"])
def test_each_part_of_a_tested_feature_is_in_its_tests(feature, detail):
    """By the names in code type, and by each word with a capital or a digit inside."""
    test = REPO / "tests" / re.findall(r"`(\S+\.py)`", detail)[0]
    sources = [test, *(path for path in test.parent.glob("*/*.py"))]
    text = "".join(path.read_text() for path in sources).lower().replace("_", "")
    feature = re.sub(r"\]\(.*?\)", "", feature)
    names = re.findall(r"`(?:\w+\.)?(\w{3,}).*?`|\b([A-Z]\w+|[a-z]+\d+)", feature)
    words = {"".join(each).lower().replace("_", "") for each in names} - {"the"} or {
        test.stem[5:].replace("_", "")
    }
    assert [word for word in words if word not in text] == []


def test_the_ops_listed_as_unavailable_are_those_that_are():
    lacking = " ".join(feature for feature, state, _ in ROWS if state == "unavailable")
    listed = {op.name for op in OPS.values() if f"`{op.name}`" in lacking}
    assert listed == {op.name for op in OPS.values() if op.provider == "unavailable"}
