"""Trainer resumes from a whole checkpoint, and with the XPU's random state."""

import json
import re
import shutil
from functools import wraps
from pathlib import Path
from typing import Any

from ds_xpu.patches import Patch

_STATE = "trainer_state.json"  # which Trainer writes last
_UNFINISHED = ".ds_xpu_unfinished"


def _numbered(folder: Any) -> list[Path]:
    found = (path for path in Path(folder).iterdir() if re.fullmatch(r"checkpoint-\d+", path.name))
    return sorted(filter(Path.is_dir, found), key=lambda path: int(path.name.partition("-")[2]))


def _is_whole(checkpoint: Path) -> bool:
    try:
        return bool(json.loads((checkpoint / _STATE).read_bytes()))
    except (OSError, ValueError):
        return False


def last_whole_checkpoint(folder: Any) -> str | None:
    found = _numbered(folder)
    # Scripts without Trainer use such folders too, and have no state file in any of them.
    usable = list(filter(_is_whole, found)) or [
        path for path in found if any(path.iterdir()) and not (path / _UNFINISHED).exists()
    ]
    return str(usable[-1]) if usable else None


def _replace_search() -> None:
    from transformers import trainer_utils

    trainer_utils.get_last_checkpoint = last_whole_checkpoint


def _random_state(trainer: Any, checkpoint: str) -> Path:
    return Path(checkpoint, f"xpu_rng_state_{trainer.args.process_index}.pth")


def _wrap_trainer() -> None:
    import torch
    from transformers.trainer import Trainer

    stock_save, stock_save_random = Trainer._save_checkpoint, Trainer._save_rng_state
    stock_load_random = Trainer._load_rng_state

    @wraps(stock_save)
    def save(trainer: Any, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        folder = Path(trainer._get_output_dir(trial), f"checkpoint-{trainer.state.global_step}")
        if trainer.args.should_save:
            folder.mkdir(parents=True, exist_ok=True)
            # Trainer's pruning would count what a killed save left, and might keep only that.
            for other in _numbered(folder.parent):
                if other != folder and (other / _UNFINISHED).exists() and not _is_whole(other):
                    shutil.rmtree(other)
            (folder / _UNFINISHED).touch()
            (folder / _STATE).unlink(missing_ok=True)
        stock_save(trainer, model, trial, *args, **kwargs)
        if trainer.args.should_save:
            (folder / _UNFINISHED).unlink(missing_ok=True)

    @wraps(stock_save_random)
    def save_random(trainer: Any, output_dir: str) -> None:
        stock_save_random(trainer, output_dir)
        if trainer.args.device.type == "xpu":
            state = torch.xpu.get_rng_state(trainer.args.device)
            torch.save(state, _random_state(trainer, output_dir))
        trainer.accelerator.wait_for_everyone()  # so that the state file does come last

    @wraps(stock_load_random)
    def load_random(trainer: Any, checkpoint: str | None) -> None:
        stock_load_random(trainer, checkpoint)
        on_xpu = trainer.args.device.type == "xpu"
        if checkpoint and on_xpu and (path := _random_state(trainer, checkpoint)).exists():
            torch.xpu.set_rng_state(torch.load(path, weights_only=True), trainer.args.device)

    methods = {"_save_checkpoint": save, "_save_rng_state": save_random}
    for name, method in (methods | {"_load_rng_state": load_random}).items():
        setattr(Trainer, name, method)


SEARCH = Patch(
    name="last_checkpoint",
    reason="Trainer resumes from a half-written checkpoint, though a whole one lies beside it.",
    replaces=("transformers.trainer_utils:get_last_checkpoint",),
    apply=_replace_search,
    after="transformers.trainer_utils",
)
SAVING = Patch(
    name="trainer_checkpoints",
    reason="Trainer saves no XPU's random state, and its pruning can keep a half-written save.",
    replaces=tuple(
        f"transformers.trainer:Trainer.{name}"
        for name in ("_save_checkpoint", "_save_rng_state", "_load_rng_state")
    ),
    apply=_wrap_trainer,
    after="transformers.trainer",
)
