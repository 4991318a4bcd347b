"""Built files, kept under the hash of what they were built from.

An entry ends with the SHA-256 of its content, so a damaged one is rebuilt, and appears by rename,
so readers need no lock. The lock only stops ranks from building the same thing side by side.
"""

import hashlib
import os
import tempfile
import uuid
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from ds_xpu import settings
from ds_xpu.runtime.errors import KernelError

_DIGEST_SIZE = hashlib.sha256().digest_size
_LOCK_PATIENCE_SECONDS = 180


class Entry(NamedTuple):
    path: Path
    content: bytes


def fetch(name: str, inputs: Iterable[str], build: Callable[[Path], None]) -> Entry:
    """The entry for `inputs`. If there is none, `build` writes it to the path that it is given."""
    key = hashlib.sha256("\0".join(inputs).encode()).hexdigest()[:24]
    path = settings.cache_dir() / f"{key}-{name}"
    if entry := _read(path):
        return entry
    with ExitStack() as stack:
        # A read-only folder, a file system without locks or a stuck builder: build regardless.
        with suppress(OSError, NotImplementedError):
            stack.enter_context(FileLock(f"{path}.lock", timeout=_LOCK_PATIENCE_SECONDS))
        try:
            return _read(path) or _store(path, _build_aside(name, build))
        except OSError as error:
            raise KernelError(f"could not build {name}: {error}") from error


def _read(path: Path) -> Entry | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    content, digest = stored[:-_DIGEST_SIZE], stored[-_DIGEST_SIZE:]
    return Entry(path, content) if hashlib.sha256(content).digest() == digest else None


def _build_aside(name: str, build: Callable[[Path], None]) -> bytes:
    with tempfile.TemporaryDirectory(prefix="ds_xpu-") as folder:
        output = Path(folder, name)
        build(output)
        return output.read_bytes()


def _store(path: Path, content: bytes) -> Entry:
    try:
        _publish(path, content)
    except OSError as error:
        path = Path(_stand_in_folder(path.parent, error.strerror).name, path.name)
        _publish(path, content)
    return Entry(path, content)


def _publish(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as file:
            file.write(content + hashlib.sha256(content).digest())
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@cache
def _stand_in_folder(unwritable: Path, reason: str | None) -> tempfile.TemporaryDirectory[str]:
    warnings.warn(
        f"ds_xpu cannot write its kernel cache {unwritable} ({reason}), so every run compiles "
        "again. Set DS_XPU_CACHE to a writable folder.",
        stacklevel=2,
    )
    return tempfile.TemporaryDirectory(prefix="ds_xpu-")
