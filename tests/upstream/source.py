"""Reads another project's definitions from its source files, without importing it."""

import ast
from collections.abc import Iterator
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def definitions(name: str) -> list[ast.AST]:
    """Every statement that binds the name: a property has two, and `if` may choose among more."""
    module, _, path = name.partition(":")
    found: list[ast.AST] = [parse(module)]
    for part in filter(None, path.split(".")):
        found = [node for scope in found for node in _bindings(scope, part)]
    if not found:
        raise LookupError(f"{name} does not exist")
    return found


@cache
def parse(module: str) -> ast.Module:
    package, *parts = module.split(".")
    spec = find_spec(package)
    for part in parts:
        folders = spec.submodule_search_locations if spec else None
        # Transformers swaps in a spec with Path objects, which PathFinder would pass over.
        spec = PathFinder.find_spec(part, list(map(str, folders))) if folders else None
    if not (spec and spec.origin and spec.origin.endswith(".py")):
        raise LookupError(f"{module} has no source file")
    return ast.parse(Path(spec.origin).read_bytes())


def _bindings(scope: ast.AST, name: str) -> Iterator[ast.AST]:
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, _DEFINITIONS):
            if node.name == name:
                yield node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            if any(isinstance(target, ast.Name) and target.id == name for target in targets):
                yield node
        elif isinstance(node, ast.stmt | ast.ExceptHandler):
            yield from _bindings(node, name)
