"""The frame at work on a small made-up project, through the real import hook."""

import sys
from dataclasses import replace
from importlib import import_module, invalidate_caches

import pytest

from ds_xpu import hook
from ds_xpu.patches import Patch, registry
from tests.rigs.launch import DEVICE_CHOICES

SOURCE = '''
class Engine:
    @staticmethod
    def step(width=2, *, name=None):
        """Says how wide."""
        return f"{name!r:>{width}} é", {**{}, 0: False}
'''
NAME = "project:Engine.step"


def apply():
    sys.modules["project"].Engine.step = lambda: "patched"


PATCH = Patch(
    name="test",
    reason="It is slow.",
    replaces=(NAME,),
    apply=apply,
    after="project",
    switch="DS_XPU_TEST_SWITCH",
)


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports the project as a job would, and says whether the patch took."""
    environ = {"DS_XPU_HOST_DEVICES": "2"}
    monkeypatch.setattr("os.environ", environ)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(hook, "PATCHABLE", ("project",))
    monkeypatch.setattr(hook, "AFTER_IMPORT", {})
    monkeypatch.setattr(registry, "_outcomes", {})
    monkeypatch.setattr(registry, "_requested", set())

    def load(source=SOURCE, patch=PATCH, before=lambda: None, **variables):
        (tmp_path / "project.py").write_text(source)
        invalidate_caches()
        environ.update(variables)
        monkeypatch.setattr(registry, "declared", lambda: {patch.name: patch})
        before()
        took = import_module("project").Engine.step() == "patched"
        (row,) = registry.survey()
        assert row["applied"] == took == registry.is_applied("test")
        return took, row["why"]

    yield load
    sys.modules.pop("project", None)


def test_an_edit_upstream_changes_nothing(load, caplog):
    assert load(SOURCE.replace("=2", "=3") + "\nOTHER = 1")[0]
    assert caplog.messages == []


def test_when_a_name_is_gone_the_stock_code_runs_with_one_warning(load, caplog):
    took, why = load(patch=replace(PATCH, replaces=(NAME, "project:Engine.gone")))
    assert not took and "gone" in why
    registry.apply_after(sys.modules["project"])
    (warning,) = caplog.messages
    assert "the patch test stands aside" in warning and "It is slow." in warning


def test_a_patch_whose_imports_fail_stands_aside(load, caplog):
    assert not load(patch=replace(PATCH, apply=lambda: import_module("project.moved")))[0]
    assert "project.moved" in caplog.text


@pytest.mark.parametrize(
    ("name", "value", "why"),
    [
        ("DS_XPU_DISABLE", "1", "DS_XPU_DISABLE is set"),
        ("DS_ACCELERATOR", "cpu", "names another accelerator"),
        ("DS_XPU_TEST_SWITCH", "off", "DS_XPU_TEST_SWITCH is off"),
    ],
)
def test_an_unwanted_patch_says_why_and_is_quiet(load, caplog, name, value, why):
    took, said = load(**{name: value})
    assert not took and why in said
    assert caplog.messages == []


@pytest.mark.parametrize("choice", DEVICE_CHOICES[1:])
def test_a_program_may_ask_for_a_patch_on_any_accelerator(load, choice):
    assert load(before=lambda: registry.request("test"), **{choice: "1"})[0]
