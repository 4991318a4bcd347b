"""The frame at work on a small made-up project, through the real import hook."""

import sys
from dataclasses import replace
from importlib import import_module, invalidate_caches
from importlib.util import module_from_spec, spec_from_file_location

import pytest

from ds_xpu import hook
from ds_xpu.patches import Patch
from ds_xpu.patches.frame import registry, upstream
from tests.rigs.launch import DEVICE_CHOICES

SOURCE = '''
class Engine:
    @staticmethod
    def step(width=2, *, name=None):
        """Says how wide."""
        return f"{name!r:>{width}} é", {**{}, 0: False}
'''
NAME = "project:Engine.step"
FINGERPRINT = "c19c9921ac87"  # the same on Python 3.10, 3.11, 3.12 and 3.13


def apply():
    sys.modules["project"].Engine.step = lambda: "patched"


PATCH = Patch(
    name="test",
    reason="It is slow.",
    tested="project 1.0",
    replaces={NAME: FINGERPRINT},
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
    upstream.parse.cache_clear()


def test_comments_docstrings_and_layout_do_not_matter(load, caplog):
    source = SOURCE.replace("Says how wide", "Other words").replace("2, *", "2,  # why\n *")
    assert load(source.replace("\n", "\r\n") + "\nOTHER = 1")[0]
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("old", "new"),
    [("=2", "=3"), ("False", "0"), ("!r", "!s"), ("@staticmethod", "@classmethod"), ("é", "e")],
)
def test_changed_code_runs_as_stock_with_one_warning(load, caplog, old, new):
    source = SOURCE.replace(old, new).replace("@classmethod", "@(lambda f: staticmethod(f))")
    assert load(source) == (False, f"upstream has changed {NAME}")
    registry.apply_after(sys.modules["project"])
    (warning,) = caplog.messages
    assert NAME in warning and "project 1.0" in warning


def test_a_name_that_is_gone_counts_as_changed(load):
    patch = replace(PATCH, relies_on={"project:Engine.gone": "", "project.gone:name": ""})
    assert load(patch=patch)[1] == "upstream has changed project:Engine.gone, project.gone:name"


def test_a_patch_whose_imports_fail_stands_aside(load, caplog):
    assert not load(patch=replace(PATCH, apply=lambda: import_module("project.moved")))[0]
    assert "failed to load" in caplog.text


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


def test_a_package_whose_folders_are_paths_is_read(tmp_path, monkeypatch):
    """Transformers replaces itself with such a one, once a processor has been imported."""
    (tmp_path / "part.py").write_text(SOURCE)
    spec = spec_from_file_location("whole", "whole.py", submodule_search_locations=[tmp_path])
    monkeypatch.setitem(sys.modules, "whole", module_from_spec(spec))
    assert upstream.fingerprint("whole.part:Engine.step") == FINGERPRINT
