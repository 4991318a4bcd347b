"""Built files, kept under the hash of what they were built from.

An entry is its content, a hash that names the tool that made it, and a hash of both, so a damaged
one is rebuilt. It appears by rename, so readers need no lock: the lock only stops ranks from
building the same thing side by side. Callers get bytes and never a path, since a file could be
swapped or deleted after it was checked.
"""

import hashlib
import os
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from ds_xpu import notices, settings
from ds_xpu.runtime.errors import KernelError
from ds_xpu.runtime.trust import distrust

_DIGEST_SIZE = hashlib.sha256().digest_size
_LOCK_PATIENCE_SECONDS = 180

_unstored: dict[Path, bytes] = {}
_refusals: dict[Path, str] = {}


def fetch(
    name: str, inputs: Iterable[str], build: Callable[[Path], None], maker: str | None = None
) -> bytes:
    """The entry for `inputs`. If there is none, `build` writes it to the path that it is given.

    `maker` names the tool that `build` would run, and another tool's entry is then built again.
    Without it, as on a node that has no compiler, any tool's entry will do.
    """
    path = _path(name, inputs)
    if (content := _unstored.get(path, _read(path, maker))) is not None:
        return content
    with ExitStack() as stack:
        # A read-only folder, a file system without locks or a stuck builder: build regardless.
        with suppress(OSError, NotImplementedError), _own_folder(path.parent):
            stack.enter_context(FileLock(f"{path}.lock", _LOCK_PATIENCE_SECONDS, mode=0o644))
        if (content := _read(path, maker)) is not None:
            return content
        content = _build_aside(name, build)
        try:
            _publish(path, content, maker)
        except OSError as error:
            _unstored[path], _refusals[path.parent] = content, error.strerror or str(error)
            notices.warn_once(
                f"the kernel cache {path.parent} cannot be written ({_refusals[path.parent]}), so "
                "every run compiles again. Set DS_XPU_CACHE to a folder that you alone may write."
            )
        return content


def refusal() -> str | None:
    """Why the folder did not take something that this process built."""
    return _refusals.get(settings.cache_dir())


def folder_distrust() -> str | None:
    """Why nothing in the folder is used, if it exists and that is so."""
    with suppress(OSError), _opened(settings.cache_dir(), os.O_DIRECTORY) as folder:
        return distrust(folder)
    return None


def is_noted(name: str, inputs: Iterable[str]) -> bool:
    return _read(_path(name, inputs), None) is not None


def note(name: str, inputs: Iterable[str]) -> None:
    """Remember a fact that is cheap to learn again, so a read-only folder is worth no warning."""
    with suppress(OSError):
        _publish(_path(name, inputs), b"", None)


def _path(name: str, inputs: Iterable[str]) -> Path:
    key = hashlib.sha256("\0".join(inputs).encode(errors="surrogateescape")).hexdigest()[:24]
    return settings.cache_dir() / f"{key}-{name}"


def _sealed(content: bytes, maker: str | None) -> bytes:
    body = content + hashlib.sha256((maker or "").encode()).digest()
    return body + hashlib.sha256(body).digest()


def _read(path: Path, maker: str | None) -> bytes | None:
    # Checked through descriptors, so that what is checked is what is read.
    with suppress(OSError), _opened(path.parent, os.O_DIRECTORY) as folder:
        if distrust(folder):
            return None
        with _opened(path.name, os.O_RDONLY, folder) as entry:
            if distrust(entry):
                return None
            with open(entry, "rb", closefd=False) as file:
                stored = file.read()
        content = stored[: -2 * _DIGEST_SIZE]
        whole = hashlib.sha256(stored[:-_DIGEST_SIZE]).digest() == stored[-_DIGEST_SIZE:]
        if whole and (maker is None or stored == _sealed(content, maker)):
            return content
    return None


def _build_aside(name: str, build: Callable[[Path], None]) -> bytes:
    try:
        with tempfile.TemporaryDirectory(prefix="ds_xpu-") as folder:
            output = Path(folder, name)
            build(output)
            return output.read_bytes()
    except OSError as error:
        raise KernelError(f"could not build {name}: {error}") from error


def _publish(path: Path, content: bytes, maker: str | None) -> None:
    draft = f".{uuid.uuid4().hex}"
    with _own_folder(path.parent) as folder:
        try:
            descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder)
            with open(descriptor, "wb") as file:
                file.write(_sealed(content, maker))
                file.flush()
                os.fsync(descriptor)
            os.replace(draft, path.name, src_dir_fd=folder, dst_dir_fd=folder)
        finally:
            with suppress(OSError):
                os.unlink(draft, dir_fd=folder)


@contextmanager
def _own_folder(path: Path) -> Iterator[int]:
    """The folder, made if need be so that only we may write it, whatever the umask."""
    for level in (*reversed(path.parents), path):
        if not os.path.isdir(level):
            level.mkdir(0o755, exist_ok=True)
    with _opened(path, os.O_DIRECTORY) as folder:
        if reason := distrust(folder):
            raise PermissionError(f"{reason}, and it holds code that would run as you")
        yield folder


@contextmanager
def _opened(path: Path | str, flags: int, folder: int | None = None) -> Iterator[int]:
    descriptor = os.open(path, flags, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
