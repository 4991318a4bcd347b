"""Reads another project's definitions from its source files, without importing it.

Decorators often hide a function from `inspect`, and a constant has no source at run time.
"""

import ast
import hashlib
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def fingerprint(name: str) -> str:
    """Of the code at "module:Class.method". Comments, docstrings and layout do not count."""
    return hashlib.sha256(_canonical(definitions(name)).encode()).hexdigest()[:12]


def changed(fingerprints: Mapping[str, str]) -> list[str]:
    """The names that are gone, or whose code is no longer what a fingerprint was taken of."""

    def matches(name: str) -> bool:
        try:
            return fingerprint(name) in fingerprints[name].split()
        except LookupError:
            return False

    return [name for name in fingerprints if not matches(name)]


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


def _canonical(node: object) -> str:
    """`ast.dump` will not do: each release of Python adds empty fields, or stops showing them."""
    if isinstance(node, list):
        return f"[{','.join(_canonical(each) for each in node if not _is_docstring(each))}]"
    if isinstance(node, ast.JoinedStr):
        # Python 3.12 leaves empty strings in some f-strings.
        return "f" + _canonical([each for each in node.values if getattr(each, "value", 0) != ""])
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = sorted(ast.iter_fields(node))
    filled = (f"{name}={_canonical(value)}" for name, value in fields if value not in (None, []))
    return f"{type(node).__name__}({','.join(filled)})"


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
