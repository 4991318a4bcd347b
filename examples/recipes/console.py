"""What a run shows: a few lines from rank 0, and one progress bar."""

import logging
import shlex
import time
import warnings
from pathlib import Path
from typing import Any

import datasets
import huggingface_hub
import torch
import transformers
from tqdm import tqdm

_BAR = "{percentage:3.0f}%|{bar:20}| step {n}/{total}{postfix}, {remaining} left"
_HARMLESS = (r"`torch\.distributed\.\w+` is deprecated", "OMP_NUM_THREADS/MKL_NUM_THREADS unset")


def say(text: str) -> None:
    if torch.distributed.get_rank() == 0:
        print(text, flush=True)


def quieten() -> None:
    """Hides warnings that ask nothing of the user, and all other bars but those of downloads."""
    for message in _HARMLESS:
        warnings.filterwarnings("ignore", message)
    pruning = logging.getLogger("transformers.trainer_utils")
    pruning.addFilter(lambda record: not record.getMessage().startswith("mtime"))
    datasets.disable_progress_bars()
    shows_downloads = not huggingface_hub.utils.are_progress_bars_disabled()
    transformers.logging.disable_progress_bar()
    if shows_downloads:
        huggingface_hub.utils.enable_progress_bars()


def command(script: str, *arguments: object) -> str:
    path = Path(__file__).with_name(script)
    path = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    return shlex.join(["python", *map(str, (path, *arguments))])


def held_out_losses(history: list[dict[str, Any]]) -> str:
    losses = [(each["step"], each["eval_loss"]) for each in history if "eval_loss" in each]
    if not losses:
        return "No record was held out, so there is no held-out loss."
    before = f"{losses[0][1]:.3f} before, " if losses[0][0] == 0 else ""
    return f"Held-out loss: {before}{losses[-1][1]:.3f} after."


class Progress(transformers.TrainerCallback):
    def __init__(self) -> None:
        self._bar: Any = None
        self._loss = ""

    def on_step_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if self._bar is None:  # after the first evaluation, which is no part of the rate
            hidden = args.disable_tqdm or not state.is_world_process_zero
            steps = {"initial": state.global_step, "total": state.max_steps}
            self._bar = tqdm(**steps, bar_format=_BAR, disable=hidden, mininterval=1)
            self._start = time.monotonic(), state.num_input_tokens_seen

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        rate = (state.num_input_tokens_seen - self._start[1]) / (time.monotonic() - self._start[0])
        self._bar.set_postfix_str(f"{self._loss}{rate:,.0f} tokens/s", refresh=False)
        self._bar.update()

    def on_log(self, args: Any, state: Any, *_: Any, logs: Any = None, **__: Any) -> None:
        if "loss" in logs:
            self._loss = f"loss {logs['loss']:.3f}, "
            if args.disable_tqdm:
                say(f"Step {state.global_step}/{state.max_steps}: loss {logs['loss']:.3f}")

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._bar is not None:
            self._bar.close()
