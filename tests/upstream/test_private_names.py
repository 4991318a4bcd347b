"""Each private name of another project that the source uses has a test here, under that name.

One that an import leads to is found by itself. Any other must be in a Protocol of
ds_xpu/zero/upstream.py, among what a patch replaces, or on a line of a file in names/. There it is
written "module:Class._name", or with dots alone for what has no Python source.
"""

import ast
from collections import Counter
from pathlib import Path

import pytest

from ds_xpu.patches import registry
from tests.rigs.tools import REPO
from tests.upstream import private_names

FOLDERS = ("ds_xpu", "op_builder", "benchmarks", "examples")
TREES = {
    str(path.relative_to(REPO)): ast.parse(path.read_text())
    for folder in FOLDERS
    for path in sorted((REPO / folder).rglob("*.py"))
}
OURS = Counter(name for tree in TREES.values() for name in private_names.defined_in(tree))
USES = {path: private_names.uses(tree, OURS) for path, tree in TREES.items()}
DECLARED = sorted(
    {
        name
        for path in Path(__file__).with_name("names").glob("*.txt")
        for line in path.read_text().splitlines()
        if (name := line.partition("#")[0].strip())
    }
)


@pytest.mark.parametrize("name", sorted({name for full, _ in USES.values() for name in full}))
def test_an_imported_name_is_still_there(name):
    assert private_names.resolves(name)


@pytest.mark.parametrize("name", DECLARED)
def test_a_declared_name_is_still_there(name):
    assert private_names.is_declared_upstream(name)


def test_no_private_name_goes_undeclared():
    covered = {name.replace(":", ".").rpartition(".")[2] for name in DECLARED}
    for patch in registry.declared().values():
        covered.update(name.replace(":", ".").rpartition(".")[2] for name in patch.replaces)
    covered.update(private_names.defined_in(TREES["ds_xpu/zero/upstream.py"]))
    assert {path: bare - covered for path, (_, bare) in USES.items() if bare - covered} == {}


def test_the_scan_sees_each_way_to_use_a_name():
    source = """
import torch.nn
from deepspeed._a import b as c
class Ours(torch.nn.Module):
    def _apply(self): super()._d(); self._own = self._e
    def _helper(self, other): other._f = getattr(other, "_g"), other._own, torch._C._h, c._i
"""
    tree = ast.parse(source)
    full, bare = private_names.uses(tree, Counter(private_names.defined_in(tree)))
    assert full == {"deepspeed._a.b", "deepspeed._a.b._i", "torch._C", "torch._C._h"}
    assert bare == {"_apply", "_d", "_e", "_f", "_g"}


def test_a_name_that_is_gone_is_seen_to_be():
    assert not private_names.resolves("torch._C._xpu_gone")
    assert not private_names.is_declared_upstream("torch.optim.optimizer:Optimizer._gone")
