"""A ZeRO checkpoint holds 8-bit moments as codes, and shows them as the values that Adam saves.

The codes make resuming exact. The values take no room. They serve DeepSpeed's converter to
universal checkpoints, which runs in a process of its own, and a job that takes another AdamW.
"""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor

from ds_xpu.optim.decoded import Decoded
from ds_xpu.optim.moments import TORCH_NAMES, EightBitMoments

CODES = "ds_xpu_8bit_state"

Saved = dict[str, Any]


def keep_values_in_checkpoints(optimizer: Any) -> None:
    optimizer.register_state_dict_post_hook(_with_values)
    optimizer.load_state_dict = partial(_load_codes, optimizer.load_state_dict)


def encode_loaded_values(optimizer: Any) -> None:
    """A universal checkpoint puts values straight into the state. They go before gradients come."""
    for master, state in optimizer.state.items():
        if TORCH_NAMES[0] in state:
            optimizer.set_moments(master, *map(state.pop, TORCH_NAMES))


def _with_values(optimizer: Any, saved: Saved) -> Saved:
    masters = chain(*(group["params"] for group in optimizer.param_groups))
    keys = chain(*(group["params"] for group in saved["param_groups"]))
    values = {
        key: {"step": int(saved["state"][key]["step"]), **_values(saved["state"][key], master)}
        for key, master in zip(keys, masters, strict=True)
        if saved["state"].get(key)
    }
    # DeepSpeed's Adam takes a checkpoint's groups for its own, and needs this key.
    groups = [group | {"bias_correction": True} for group in saved["param_groups"]]
    return saved | {"state": values, "param_groups": groups, CODES: saved["state"]}


def _values(state: Saved, master: Tensor) -> dict[str, Tensor]:
    codes, scales = (state[name] for name in EightBitMoments.names)
    return {
        name: Decoded(codes, scales, which, master.shape, master.dtype)
        for which, name in enumerate(TORCH_NAMES)
    }


def _load_codes(load: Callable[[Saved], None], saved: Saved) -> None:
    load(saved | {"state": saved[CODES]} if CODES in saved else saved)
