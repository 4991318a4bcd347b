"""Finds where the source uses a private name that is not its own, and checks that a name exists."""

import ast
import pkgutil
from importlib.util import find_spec
from pathlib import Path

from tests.upstream import source as upstream

PROJECTS = ("torch", "deepspeed", "accelerate", "transformers", "trl", "lightning")
PROJECTS += ("pytorch_lightning", "lightning_fabric")
# Python's own, which are public in spite of their looks.
_STANDARD = {"_asdict", "_exit", "_field_defaults", "_fields", "_fields_", "_make", "_replace"}
_BY_STRING = ("getattr", "hasattr", "setattr", "delattr")


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_"


def defined_in(tree):
    """Names that this code binds, on its own objects."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and _on_self(node):
            yield node.attr


def uses(tree, ours):
    """Private names that imports lead to, in full, and those on objects of unknown origin.

    `ours` counts how often the whole source defines each name.
    """
    imported = dict(_imports(tree))
    full = {name for name in imported.values() if any(map(is_private, name.split(".")))}
    bare, here = set(), set(defined_in(tree))
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            root, _, rest = ast.unparse(node).partition(".")
            if root in imported and rest.replace(".", "").isidentifier():
                name = f"{imported[root]}.{rest}"
                full.update([name] if any(map(is_private, name.split("."))) else [])
            elif root == "super()" and is_private(node.attr):
                bare.update([node.attr] if ours[node.attr] < 2 else [])  # the override is one
            elif is_private(node.attr) and node.attr not in (ours if _on_self(node) else here):
                bare.add(node.attr)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in _BY_STRING:
            names = (each.value for each in node.args[1:2] if isinstance(each, ast.Constant))
            bare |= {name for name in names if is_private(name)} - here
        elif isinstance(node, ast.ClassDef):
            bare |= _overridden(node, imported)
    return full, bare - _STANDARD


def is_declared_upstream(name):
    """For "module:Class.name", which may also be an attribute that the class's code sets."""
    if ":" not in name:
        return resolves(name)
    owner, _, last = name.replace(":", ":.").rpartition(".")
    scopes = upstream.definitions(owner.replace(":.", ":"))
    nodes = [node for scope in scopes for node in ast.walk(scope)]
    stored = (
        n.attr for n in nodes if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store)
    )
    return last in {*stored, *(each for scope in scopes for each in defined_in(scope))}


def resolves(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        # A CPU build of torch lacks the XPU bindings, but has the same type stubs.
        stubs = Path(find_spec("torch").origin).with_name("_C") / "__init__.pyi"
        owner, _, last = name.rpartition(".")
        return owner == "torch._C" and f"\ndef {last}(" in stubs.read_text()
    return True


def _on_self(node):
    return isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")


def _imports(tree):
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            name = f"{node.module}.{alias.name}" if hasattr(node, "module") else alias.name
            package = name.partition(".")[0]
            if package in PROJECTS:
                yield alias.asname or alias.name, name
                if isinstance(node, ast.Import) and not alias.asname:
                    yield package, package


def _overridden(definition, imported):
    """Calls to these would end in silence if upstream renamed them, so each must be declared."""
    methods = [each.name for each in definition.body if isinstance(each, ast.FunctionDef)]
    bases = (ast.unparse(base).partition(".") for base in definition.bases)
    bases = [imported[root] + dot + rest for root, dot, rest in bases if root in imported]
    return {
        name for base in bases for name in filter(is_private, methods) if resolves(f"{base}.{name}")
    }
