from importlib import import_module

import pytest

from tests.rigs.tools import REPO


@pytest.fixture
def samples(monkeypatch, tmp_path):
    """The recipes' module of that name, with a cache of its own and no network."""
    monkeypatch.syspath_prepend(REPO / "examples" / "recipes")
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / ".cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    return import_module("samples")
