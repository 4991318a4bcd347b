"""Imports run one way, also those inside functions."""

import ast
from graphlib import TopologicalSorter

from tests.rigs.tools import REPO

# A part may import those of the rows below it, and no other of its own row.
LAYERS = [
    "cli",
    "planner report",
    "commands lightning",
    "patches",
    "integrations",
    "activation",
    "accelerator zero",
    "attention op_builder optim",
    "ops launch",
    "runtime hardware hook",
    "csrc settings notices versions triton_support",
]
HEIGHT = {part: height for height, row in enumerate(reversed(LAYERS)) for part in row.split()}
FILES = {
    ".".join(["ds_xpu", *path.relative_to(REPO).with_suffix("").parts])
    .replace("ds_xpu.ds_xpu", "ds_xpu")
    .removesuffix(".__init__"): path
    for folder in ("ds_xpu", "op_builder", "csrc")
    for path in (REPO / folder).rglob("*.py")
}
del FILES["ds_xpu"]  # it only names what it will load when asked


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                module = f"{node.module}.{alias.name}"
                yield module if module in FILES else node.module


IMPORTS = {module: set(imported_by(path)) & FILES.keys() for module, path in FILES.items()}


def test_no_part_imports_one_above_or_beside_it():
    wrong = [
        f"{module} imports {other}"
        for module, others in IMPORTS.items()
        for other in others
        for ours, theirs in [(module.split(".")[1], other.split(".")[1])]
        if ours != theirs and HEIGHT[ours] <= HEIGHT[theirs]
    ]
    assert wrong == []


def test_there_is_no_cycle():
    assert set(TopologicalSorter(IMPORTS).static_order()) == FILES.keys()
