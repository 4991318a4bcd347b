import subprocess
import sys
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec

import pytest

from ds_xpu import hook


def test_python_starts_with_the_hook_and_nothing_else(tmp_path):
    script = "import sys; print(*(type(finder).__module__ for finder in sys.meta_path))"
    started = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert started.stdout.split().count(b"ds_xpu.hook") == 1

    script = """
import os, sys
before = set(sys.modules)
import ds_xpu.hook; ds_xpu.hook.install()
print(*sorted(set(sys.modules) - before))
"""
    root = hook.__file__.removesuffix("ds_xpu/hook.py")
    bare = subprocess.run([sys.executable, "-S", "-c", script], cwd=root, capture_output=True)
    assert bare.stdout.split() == [b"ds_xpu", b"ds_xpu.hook"]


@pytest.fixture
def seen(tmp_path, monkeypatch):
    """The modules that the hook hands to the listener of `watched`."""
    (tmp_path / "watched.py").write_text("finished = True")
    (tmp_path / "listener.py").write_text("seen = []\nnote = seen.append")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(hook.AFTER_IMPORT, "watched", "listener:note")
    yield import_module("listener").seen
    for name in "watched", "listener":
        sys.modules.pop(name, None)


def test_the_callback_runs_once_and_the_module_keeps_its_own_loader(seen):
    import_module("watched")
    module = import_module("watched")
    assert seen == [module]
    assert type(module.__loader__) is type(module.__spec__.loader) is SourceFileLoader


def test_asking_whether_a_module_exists_does_not_use_up_the_hook(seen):
    assert find_spec("watched").loader.get_source("watched") == "finished = True"
    assert seen == []
    import_module("watched")
    assert seen[0].finished


def test_a_module_that_replaces_itself_is_handed_over_as_replaced(seen, tmp_path):
    (tmp_path / "watched.py").write_text("import sys; sys.modules[__name__] = sys")
    import_module("watched")
    assert seen == [sys]


def test_a_missing_module_is_still_missing(seen, tmp_path):
    (tmp_path / "watched.py").unlink()
    with pytest.raises(ModuleNotFoundError):
        import_module("watched")
    assert seen == []


def test_another_hook_that_delegates_does_not_loop(seen, monkeypatch):
    class Delegating:
        def find_spec(self, name, path, target=None):
            others = (each for each in sys.meta_path if each is not self)
            return next(filter(None, (each.find_spec(name, path) for each in others)), None)

    monkeypatch.setattr(sys, "meta_path", [Delegating(), *sys.meta_path])
    module = import_module("watched")
    assert seen == [module]
