"""Whose error is it? Asks the installed source, so that a new message needs no new rule."""

import ast
import heapq
import os
import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

# In a checkout, op_builder lies beside ds_xpu.
_PACKAGES = {"ds_xpu": ("ds_xpu", "ds_xpu.op_builder"), "deepspeed": ("deepspeed",)}
_INSTALLED = re.compile(rf".*-packages/(({'|'.join(_PACKAGES)})/.+)")
_WORDS_IN_A_RUN = 3
_FILES_PARSED = 6
# Fewer, and it may be anyone's: "module X has no attribute Y".
_FEWEST_FIXED_WORDS = 5


def origin(message: str, frame: str) -> tuple[str, str] | None:
    """The package that raised the error, and its FILE:LINE if that is known."""
    if installed := _INSTALLED.fullmatch(frame):
        return installed[2], installed[1]
    for package, modules in _PACKAGES.items():
        for folder in filter(None, map(_folder, modules)):
            # A checkout, unless it is a user's script in a folder of the same name.
            _, inside, place = frame.rpartition(f"/{folder.name}/")
            if inside and os.path.isfile(folder / place.rpartition(":")[0]):
                return package, f"{folder.name}/{place}"
            if not frame and (raised := _raised_in(folder, message)):
                return package, raised
        if message.startswith(f"{package}."):
            return package, frame
    return None


def _folder(module: str) -> Path | None:
    """Found without importing DeepSpeed, which would take seconds."""
    spec = find_spec(module)
    return Path(spec.origin).parent if spec and spec.origin else None


def _raised_in(folder: Path, message: str) -> str | None:
    words = message.split()[:40]
    runs = [" ".join(words[i : i + _WORDS_IN_A_RUN]) for i in range(len(words) - 2)]
    sources = ((path, path.read_text("utf-8", "replace")) for path in folder.rglob("*.py"))
    scored = ((sum(run in source for run in runs), path, source) for path, source in sources)
    for score, path, source in heapq.nlargest(_FILES_PARSED, scored):
        for line, pieces in _messages(source) if score else ():
            is_distinct = len(re.findall(r"\w+", " ".join(pieces))) >= _FEWEST_FIXED_WORDS
            if is_distinct and _holds_in_order(message, pieces):
                return f"{path.relative_to(folder.parent)}:{line}"
    return None


def _messages(source: str) -> Iterator[tuple[int, list[str]]]:
    """The fixed text of the first line of each `raise` and `assert`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Assert):
            text = node.msg
        elif isinstance(node, ast.Raise) and isinstance(node.exc, ast.Call) and node.exc.args:
            text = node.exc.args[0]
        else:
            continue
        parts = text.values if isinstance(text, ast.JoinedStr) else [text]
        whole = "\0".join(str(part.value) for part in parts if isinstance(part, ast.Constant))
        yield node.lineno, " ".join(whole.partition("\n")[0].split()).split("\0")


def _holds_in_order(message: str, pieces: list[str]) -> bool:
    position = 0
    for piece in pieces:
        position = message.find(piece, position)
        if position < 0:
            return False
        position += len(piece)
    return True
