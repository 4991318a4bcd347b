"""The output folder: whether to resume from it, and whether its disk holds the checkpoints."""

import json
import math
import shutil
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from planning import AUTO_BATCH, Setup
from sources import BadInput
from transformers import TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from ds_xpu.commands.findings import gib
from ds_xpu.zero.footprint.checkpoint import checkpoint_bytes

_UNFINISHED_COMMAND, _SETUP = "unfinished_command.json", "setup.json"


def last_checkpoint(folder: Path, resumes: bool) -> str | None:
    if folder.is_file():
        raise BadInput(f"--output_dir {folder} is a file")
    last = get_last_checkpoint(folder) if folder.exists() else None
    command = folder / _UNFINISHED_COMMAND
    if command.exists() and command.read_text() == _this_command():
        return last  # this very command was cut short
    if resumes and not last:
        raise BadInput(f"--resume needs a checkpoint, and {folder} has none")
    if not resumes and (last or any(folder.glob("*.safetensors"))):
        raise BadInput(f"{folder} holds an earlier run: add --resume, or name another --output_dir")
    return last


def setup_of(checkpoint: str) -> Setup:
    reason = f"the setup of {checkpoint}, which this run resumes."
    if (path := Path(checkpoint).with_name(_SETUP)).exists():
        return Setup(**json.loads(path.read_text()) | {"reason": reason})
    # Releases before 0.4 kept only DeepSpeed's config, with its "auto" values filled in.
    states = min(Path(checkpoint).glob("*/*_model_states.pt"))
    config = torch.load(states, map_location="meta", weights_only=False)["ds_config"]
    config["optimizer"]["params"] = dict.fromkeys(config["optimizer"]["params"], "auto")
    return Setup(config | AUTO_BATCH | {"gradient_clipping": "auto"}, reason, may_pack=False)


class Folder(TrainerCallback):
    def __init__(self, path: Path, setup: Setup) -> None:
        self._path, self._setup = path, setup
        self.trainer: Any = None

    def on_train_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        refusal = [self._lack_of_room(args, state) if args.should_save else None]
        torch.distributed.broadcast_object_list(refusal)
        if refusal[0]:
            raise BadInput(refusal[0])
        if args.should_save:
            self._write(_SETUP, json.dumps(asdict(self._setup), indent=2))
            self._write(_UNFINISHED_COMMAND, _this_command())

    def finish(self) -> None:
        if self.trainer.args.should_save:
            (self._path / _UNFINISHED_COMMAND).unlink()

    def _lack_of_room(self, args: Any, state: Any) -> str | None:
        saves = {"no": 0, "steps": math.ceil(state.max_steps / state.save_steps)}
        count = saves.get(args.save_strategy.value, state.num_train_epochs)
        kept = min(count, args.save_total_limit or count)
        engine = self.trainer.model_wrapped
        each, result = checkpoint_bytes(engine)
        # A checkpoint is written before an old one goes, and the result comes after the last.
        needed = kept * each + max(each * (count > kept), result)
        there = (path.stat().st_size for path in self._path.glob("checkpoint-*/**/*.*"))
        if needed <= (room := shutil.disk_usage(self._path).free + sum(there)):
            return None
        return (
            f"the checkpoints and the result need {gib(needed)}, and {self._path} has room for "
            f"{gib(room)}. A checkpoint takes {gib(each)}. Name an --output_dir on a larger disk, "
            "or do without checkpoints: --save_strategy no"
        )

    def _write(self, name: str, text: str) -> None:
        unfinished = (self._path / name).with_suffix(".part")
        unfinished.write_text(text)
        unfinished.replace(self._path / name)


def _this_command() -> str:
    return json.dumps([word for word in sys.argv if not word.startswith("--local_rank")])
