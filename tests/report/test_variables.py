import ast
import os
import re

import pytest

from ds_xpu import settings
from ds_xpu.commands.children import Outcome
from ds_xpu.launch.forwarding import forwarded
from ds_xpu.patches import registry
from ds_xpu.report.checks import variables
from ds_xpu.report.machine import Machine
from ds_xpu.report.selftest import collectives
from tests.report.computer import ALCF
from tests.rigs.tools import REPO

OF_PATCHES = {patch.switch for patch in registry.declared().values() if patch.switch}
KNOWN = {*settings.SWITCHES, *settings.VALUES, *OF_PATCHES}


def machine(xpus=2):
    return Machine(REPO, 0, {"deepspeed": Outcome({"count": xpus})})


def test_every_variable_in_the_source_is_known_forwarded_and_documented():
    paths = [*REPO.glob("ds_xpu/**/*.py"), *REPO.glob("op_builder/*.py")]
    nodes = (node for path in paths for node in ast.walk(ast.parse(path.read_text())))
    texts = {str(node.value) for node in nodes if isinstance(node, ast.Constant)}
    assert {text for text in texts if re.fullmatch("DS_XPU_[A-Z0-9_]+", text)} == KNOWN
    assert set(forwarded(dict.fromkeys(KNOWN, "1"), [])) == KNOWN
    manual = "".join(path.read_text() for path in REPO.glob("docs/*.md"))
    assert [name for name in KNOWN if name not in manual] == []


@pytest.mark.parametrize("name", sorted(KNOWN - {"DS_XPU_CACHE"}))
def test_a_malformed_variable_fails(monkeypatch, name):
    monkeypatch.setenv(name, "maybe")
    check = variables.own_settings(machine())
    assert check.status == "fail" and f"{name}='maybe'" in check.summary


@pytest.mark.parametrize("name", ["DS_XPU_DISABLED", "ds_xpu_disable"])
def test_a_misspelt_variable_is_named_without_its_value(monkeypatch, name):
    monkeypatch.setenv(name, "secret")
    check = variables.own_settings(machine())
    assert check.status == "warn" and check.summary.endswith("is DS_XPU_DISABLE.")
    assert "secret" not in check.summary


@pytest.mark.parametrize(("value", "expected"), [("", True), (" ", True), (" OFF ", False)])
def test_a_switch_that_is_on_by_default(monkeypatch, value, expected):
    monkeypatch.setenv("DS_XPU_WATCH_RANKS", value)
    assert settings.flag("DS_XPU_WATCH_RANKS", default=True) == expected


@pytest.mark.parametrize(("xpus", "status"), [(1, "ok"), (2, "warn")])
def test_expandable_segments_matter_with_several_devices(monkeypatch, xpus, status):
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    assert variables.oneccl(machine(xpus)).status == status


def test_the_old_way_to_start_sysman(monkeypatch):
    monkeypatch.setenv("ZES_ENABLE_SYSMAN", "1")
    assert variables.sysman(machine()).fix.endswith("unset ZES_ENABLE_SYSMAN")


def test_the_self_tests_ranks_keep_what_real_ones_would_and_blame_it(monkeypatch, tmp_path):
    (tmp_path / "deepspeed.py").write_text(
        "import os; raise OSError(os.environ['CCL_PROCESS_LAUNCHER'])"
    )
    monkeypatch.setattr(os, "environ", os.environ | ALCF | {"PYTHONPATH": str(tmp_path)})
    check = collectives.check_sums(collectives.run_ranks(2, 120))
    assert check.status == "fail" and "OSError: pmix" in check.summary
    assert check.fix.endswith("unset CCL_PROCESS_LAUNCHER CCL_ATL_TRANSPORT CCL_KVS_MODE")
