"""Holds every patch to its terms, against the installed releases of what it patches."""

import pkgutil
import subprocess
import sys

import pytest

from ds_xpu import hook
from ds_xpu.patches import registry
from tests.upstream import source as upstream

PATCHES = registry.declared()


@pytest.mark.parametrize("name", sorted({n for patch in PATCHES.values() for n in patch.replaces}))
def test_what_a_patch_replaces_exists(name):
    assert pkgutil.resolve_name(name) is not None


@pytest.mark.parametrize("name", PATCHES)
def test_the_hook_sees_the_module_that_the_patch_waits_for(name):
    assert PATCHES[name].after.partition(".")[0] in hook.PATCHABLE
    upstream.parse(PATCHES[name].after)


def test_finding_the_patches_imports_nothing_that_they_patch():
    script = "import sys, ds_xpu.patches.registry as r; r.declared(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "ds_xpu.patches.zero_seam" in loaded
    assert not set(loaded) & set(hook.PATCHABLE)
