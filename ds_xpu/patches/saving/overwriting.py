"""Saving over a checkpoint, so that a crash leaves the old one or the new one.

The new files are written to a hidden folder. Renaming that folder commits them. They are then moved
into place, and the next load or save finishes a move that was cut short.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from deepspeed import comm as dist

_UNFINISHED, _COMMITTED = ".ds_xpu_saving", ".ds_xpu_saved"


@contextmanager
def whole_file(path: Any) -> Iterator[str]:
    """Yields the name to write to. The file gets its own name once it is whole and on the disk."""
    unfinished = Path(path).with_name(f".{Path(path).name}.{dist.get_rank()}.part")
    try:
        yield str(unfinished)
        with unfinished.open("rb") as file:
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


@contextmanager
def folder_for(engine: Any, save_dir: Any, tag: Any) -> Iterator[Any]:
    """Yields the folder that DeepSpeed should save to."""
    if not save_dir or engine.checkpoint_engine.is_decoupled():  # that one writes after we return
        yield save_dir
        return
    folder = Path(save_dir)
    if engine.local_rank <= 0:  # on each node, since the nodes may have disks of their own
        move_committed(folder)
        shutil.rmtree(folder / _UNFINISHED, ignore_errors=True)
    dist.barrier()
    name = f"global_step{engine.global_steps}" if tag is None else str(tag)
    overwrites = any((folder / name).glob("*_states.pt"))
    yield str(folder / _UNFINISHED) if overwrites else save_dir
    if overwrites and engine.local_rank <= 0:
        with suppress(FileNotFoundError):
            (folder / _UNFINISHED).rename(folder / _COMMITTED)
        move_committed(folder)
    dist.barrier()


def move_committed(folder: Path) -> None:
    """Several ranks may be at it at once."""
    committed = folder / _COMMITTED
    # From the deepest folder up, so that `latest` comes after the files that it names.
    for parent, _, names in os.walk(committed, topdown=False):
        target = folder / Path(parent).relative_to(committed)
        target.mkdir(parents=True, exist_ok=True)
        for name in names:
            with suppress(FileNotFoundError):
                Path(parent, name).replace(target / name)
        with suppress(OSError):
            Path(parent).rmdir()
