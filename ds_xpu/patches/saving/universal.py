"""With `load_universal`, DeepSpeed ignores every later checkpoint, and the frozen weights."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from deepspeed.runtime.zero import GatheredParameters

from ds_xpu.launch.rank import tell


@contextmanager
def unless_outdated(engine: Any, load_dir: Any, tag: Any) -> Iterator[None]:
    if tag is not None or not engine.load_universal_checkpoint():
        yield
        return
    ordinary, converted = (_facts(Path(load_dir), name) for name in ("latest", "latest_universal"))
    if not ordinary or (converted and converted["global_steps"] >= ordinary["global_steps"]):
        yield
        return
    step, ranks = ordinary["global_steps"], ordinary["dp_world_size"]
    if ranks != engine.seq_dp_world_size:
        raise ValueError(
            f"The newest checkpoint in {load_dir} is of step {step}, on {ranks} ranks, and is not "
            f"converted. To resume on {engine.seq_dp_world_size}, run ds_to_universal on it."
        )
    tell(
        f"load_universal is on, but step {step} is the newest and needs no converting. It is used."
    )
    with patch.object(engine._config, "load_universal_checkpoint", False):
        yield


def _facts(folder: Path, pointer: str) -> dict[str, Any] | None:
    if not (folder / pointer).is_file():
        return None
    tag = (folder / pointer).read_text().strip()
    path = min((folder / tag).glob("*mp_rank_00_model_states.pt"), default=None)
    if path is None:
        return None
    saved = _open(path)
    return {key: saved[key] for key in ("global_steps", "dp_world_size")}


def load_frozen(engine: Any, path: Path) -> None:
    """`path` is the file of model states that this rank loaded."""
    if engine.mp_world_size > 1:  # the slices may have been cut another way
        return
    files = [path]
    if path.name.startswith("zero_pp_rank_"):  # ZeRO-3 saves a piece of each weight on each rank
        count = len(list(path.parent.glob("zero_pp_rank_*_mp_rank_00_model_states.pt")))
        names = (f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt" for rank in range(count))
        files = [path.with_name(name) for name in names]
    # Below ZeRO-2, only the module's own state has them.
    pieces = [each.get("frozen_param_fragments") or each["module"] for each in map(_open, files)]
    for name, param in engine.module.named_parameters():
        if name in pieces[0] and pieces[0][name].numel() and not param.requires_grad:
            whole = torch.cat([each[name].flatten() for each in pieces])
            with GatheredParameters([param], modifier_rank=0):
                param.data.copy_(whole[: param.numel()].view(param.shape))


def _open(path: Path) -> dict[str, Any]:
    # DeepSpeed's fast writer saves in torch's older format, which cannot be mapped.
    return torch.load(path, map_location="cpu", weights_only=False, mmap=zipfile.is_zipfile(path))
