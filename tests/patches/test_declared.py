"""Holds every patch to its terms, against the installed releases of what it patches."""

import subprocess
import sys

import pytest

from ds_xpu import hook
from ds_xpu.patches.frame import registry, upstream

PATCHES = registry.declared()
FINGERPRINTS = [
    pytest.param(name, fingerprint, id=f"{patch.name}-{name}")
    for patch in PATCHES.values()
    for name, fingerprint in patch.fingerprints.items()
]


@pytest.mark.parametrize(("name", "fingerprint"), FINGERPRINTS)
def test_upstream_is_the_code_that_the_patch_was_written_for(name, fingerprint):
    assert upstream.fingerprint(name) in fingerprint.split()


@pytest.mark.parametrize("name", PATCHES)
def test_the_hook_sees_the_module_that_the_patch_waits_for(name):
    assert PATCHES[name].after.partition(".")[0] in hook.PATCHABLE
    upstream.parse(PATCHES[name].after)


def test_finding_the_patches_imports_nothing_that_they_patch():
    script = "import sys, ds_xpu.patches.frame.registry as r; r.declared(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "ds_xpu.patches.zero_optimizers" in loaded
    assert not set(loaded) & set(hook.PATCHABLE)
