"""A save never spoils the checkpoint before it, and a load finds the newest."""

from functools import wraps
from pathlib import Path
from typing import Any

from ds_xpu.patches import Patch

_TORCH_ENGINE = "deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine"


def _wrap_engine() -> None:
    from deepspeed import DeepSpeedEngine
    from deepspeed.runtime.checkpoint_engine.torch_checkpoint_engine import TorchCheckpointEngine

    from ds_xpu.patches.saving import overwriting, universal

    stock_save, stock_load = DeepSpeedEngine.save_checkpoint, DeepSpeedEngine.load_checkpoint
    stock_write = TorchCheckpointEngine.save

    @wraps(stock_save)
    def save(engine: Any, save_dir: Any, tag: Any = None, *args: Any, **kwargs: Any) -> Any:
        with overwriting.folder_for(engine, save_dir, tag) as folder:
            return stock_save(engine, folder, tag, *args, **kwargs)

    @wraps(stock_load)
    def load(engine: Any, load_dir: Any, tag: Any = None, *args: Any, **kwargs: Any) -> Any:
        overwriting.move_committed(Path(load_dir))
        with universal.unless_outdated(engine, load_dir, tag):
            path, client_state = stock_load(engine, load_dir, tag, *args, **kwargs)
            if path and engine.load_universal_checkpoint():
                universal.load_frozen(engine, Path(path))
        return path, client_state

    @wraps(stock_write)
    def write(writer: Any, state_dict: Any, path: Any) -> None:
        with overwriting.whole_file(path) as unfinished:
            stock_write(writer, state_dict, unfinished)

    DeepSpeedEngine.save_checkpoint, DeepSpeedEngine.load_checkpoint = save, load
    TorchCheckpointEngine.save = write


PATCH = Patch(
    name="checkpoints",
    reason="A save that dies can spoil an older checkpoint, and load_universal hides newer ones.",
    replaces=(
        "deepspeed:DeepSpeedEngine.save_checkpoint",
        "deepspeed:DeepSpeedEngine.load_checkpoint",
        f"{_TORCH_ENGINE}:TorchCheckpointEngine.save",
    ),
    apply=_wrap_engine,
)
