"""Every place in ds_xpu/zero that waits for a stream."""

import ast

from tests.rigs.tools import REPO

_WAITS = ("wait", "join", "synchronize", "wait_stream", "wait_event")


def waits():
    """As "file:line". A join with an argument is a string's."""
    for path in sorted((REPO / "ds_xpu/zero").rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call):
                name = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
                if name in _WAITS and not (name == "join" and node.args):
                    yield f"{path.relative_to(REPO)}:{node.lineno}"
