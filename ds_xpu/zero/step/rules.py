"""How each optimizer updates one partition. State keeps its owner's form, for checkpoints' sake."""

from collections.abc import Callable
from typing import Any

import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.ops.lion import FusedLion
from torch import Tensor

from ds_xpu import optim
from ds_xpu.ops.optimizers.adam import partition_adam_step
from ds_xpu.ops.optimizers.lion import partition_lion_step
from ds_xpu.ops.optimizers.partition import Partition
from ds_xpu.optim.moments import TORCH_NAMES

Group = dict[str, Any]

OUR_OPTIMIZERS = tuple(getattr(optim, name) for name in optim.__all__)
_TORCH_OPTIMIZERS = (torch.optim.Adam, torch.optim.AdamW)
_UNSERVED_TORCH_OPTIONS = ("amsgrad", "maximize", "capturable", "differentiable")


def unserved_option(groups: list[Group]) -> str | None:
    """For one of torch's optimizers."""
    return next((key for key in _UNSERVED_TORCH_OPTIONS if any(g.get(key) for g in groups)), None)


def is_torchs(optimizer: object) -> bool:
    return type(optimizer) in _TORCH_OPTIMIZERS


def prepare_own_step(optimizer: Any) -> None:
    """With `fused=True`, torch's kernel reads the step count from the device."""
    for group in optimizer.param_groups if is_torchs(optimizer) else ():
        for master in group["params"]:
            if group["fused"] and (state := optimizer.state.get(master)):
                state["step"] = state["step"].to(master.device)


def zero_moments(optimizer: Any, master: Tensor) -> dict[str, Any]:
    if isinstance(optimizer, OUR_OPTIMIZERS):
        return optimizer.new_state(master)
    return _zeros(master, *TORCH_NAMES[: 1 if isinstance(optimizer, FusedLion) else 2])


def _adam(optimizer: Any, group: Group, partition: Partition) -> None:
    state = _next_state(optimizer, group, partition.master, "exp_avg", "exp_avg_sq")
    _run_adam(group, partition, state, bool(optimizer.adam_w_mode), bool(group["bias_correction"]))


def _torch_adam(optimizer: Any, group: Group, partition: Partition) -> None:
    state = optimizer.state[partition.master]
    if not state:
        state.update(step=0, **_zeros(partition.master, "exp_avg", "exp_avg_sq"))
    # On the host, where reading it costs no wait. Loading a checkpoint moves it as torch needs.
    state["step"] = torch.tensor(int(state["step"]) + 1, dtype=torch.float32, device="cpu")
    _run_adam(group, partition, state, group["decoupled_weight_decay"], bias_correction=True)


def _run_adam(
    group: Group,
    partition: Partition,
    state: dict[str, Any],
    decoupled: bool,
    bias_correction: bool,
) -> None:
    partition_adam_step(
        partition,
        state["exp_avg"],
        state["exp_avg_sq"],
        eps=group["eps"],
        decoupled=decoupled,
        bias_correction=bias_correction,
        **_options(group, state),
    )


def _lion(optimizer: Any, group: Group, partition: Partition) -> None:
    state = _next_state(optimizer, group, partition.master, "exp_avg")
    partition_lion_step(partition, state["exp_avg"], **_options(group, state))


def _next_state(optimizer: Any, group: Group, master: Tensor, *moments: str) -> dict[str, Any]:
    """The state as DeepSpeed's optimizers keep it."""
    first_step = group.setdefault("step", 0)
    state = optimizer.state[master]
    if not state:
        state.update(step=first_step, **_zeros(master, *moments))
    state["step"] = int(state["step"]) + 1
    return state


def _zeros(master: Tensor, *moments: str) -> dict[str, Tensor]:
    return {name: torch.zeros_like(master) for name in moments}


def _options(group: Group, state: dict[str, Any]) -> dict[str, Any]:
    return {
        "lr": float(group["lr"]),
        "betas": tuple(map(float, group["betas"])),
        "weight_decay": group["weight_decay"],
        "step": int(state["step"]),
        "rounding_seed": group.get("seed", 0),
    }


# By exact type, since a subclass may have a step of its own.
RULES: dict[type, Callable[[Any, Group, Partition], None]] = {
    FusedAdam: _adam,
    DeepSpeedCPUAdam: _adam,  # which DeepSpeed and Accelerate choose for offload
    FusedLion: _lion,
    **dict.fromkeys(_TORCH_OPTIMIZERS, _torch_adam),
    **{ours: ours.step_partition for ours in OUR_OPTIMIZERS},
}


# Those that a config can name. There, "AdamW" is DeepSpeed's Adam with decoupled weight decay.
FUSED_NAMES = {kind.__name__.removeprefix("Fused").lower() for kind in RULES}
FUSED_NAMES.remove(DeepSpeedCPUAdam.__name__.lower())
