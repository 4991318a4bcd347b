"""Accelerate and Trainer on host ranks.

Accelerate looks for a GPU, finds none and reports a world of one, so every rank would train on the
same samples. It has two levers, and each has a catch. ACCELERATE_USE_CPU also turns DeepSpeed off.
A state made in advance starts the process group, and TrainingArguments throws that state away.
What they cannot reach is stopped before the first weight changes.
"""

import os
from contextlib import suppress

from ds_xpu.activation import asked_for
from ds_xpu.launch.rank import current_placement
from ds_xpu.patches import Patch

_USE_CPU = "ACCELERATE_USE_CPU"
_our_variables: list[str] = []


def _prepare_accelerate() -> None:
    import accelerate
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    register_optimizer_step_pre_hook(check_state)
    # Only DeepSpeed's launcher sets CROSS_RANK. Its scripts accept a group that already runs.
    if "CROSS_RANK" in os.environ or _deepspeed_requested():
        if _is_the_rank_itself():
            accelerate.PartialState(cpu=True)
    elif _USE_CPU not in os.environ:
        os.environ[_USE_CPU] = "true"
        _our_variables.append(_USE_CPU)


def _prepare_trainer() -> None:
    from transformers.trainer import DEFAULT_CALLBACKS
    from transformers.trainer_callback import TrainerCallback

    # Trainer has use_cpu=True, which allows bf16 and ZeRO as long as the variable is not set.
    while _our_variables:
        os.environ.pop(_our_variables.pop(), None)

    # With ZeRO, DeepSpeed would fail before the first step, blaming the batch size.
    class HostRankCheck(TrainerCallback):
        def on_init_end(self, *args: object, **kwargs: object) -> None:
            check_state()

    DEFAULT_CALLBACKS.append(HostRankCheck)  # type: ignore[arg-type]


def _unneeded() -> str | None:
    asked = asked_for()
    if asked and asked.kind == "host" and _launched_ranks() > 1:
        return None
    return "only a job of several host ranks needs it"


def _launched_ranks() -> int:
    placement = current_placement()
    return placement.world_size if placement else 1


def _deepspeed_requested() -> bool:
    return os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"


def _is_the_rank_itself() -> bool:
    """A rank's children, such as data loaders, inherit its variables but must not join."""
    import psutil

    with suppress(psutil.Error):  # the launcher may be another user's daemon
        return "LOCAL_RANK" not in psutil.Process(os.getppid()).environ()
    return True


def check_state(*_hook_arguments: object) -> None:
    from accelerate import DistributedType
    from accelerate.state import AcceleratorState, is_initialized

    if not is_initialized():
        return
    state = AcceleratorState()
    if state.num_processes < _launched_ranks():
        raise RuntimeError(
            f"Accelerate sees {state.num_processes} of {_launched_ranks()} host ranks, so they "
            "would all train on the same samples. With Trainer, pass use_cpu=True to "
            "TrainingArguments. Otherwise call accelerate.PartialState(cpu=True) before "
            "Accelerator()."
        )
    if _deepspeed_requested() and state.distributed_type != DistributedType.DEEPSPEED:
        raise RuntimeError(
            f"Accelerate ignores the DeepSpeed config when given cpu=True or {_USE_CPU}. On host "
            "ranks, leave both out and start the script with `deepspeed` or "
            "`accelerate launch --use_deepspeed`."
        )


# This one replaces nothing, and `check_state` verifies the outcome.
ACCELERATE = Patch(
    name="accelerate_host_ranks",
    reason="Accelerate takes each host rank for a world of one.",
    apply=_prepare_accelerate,
    after="accelerate",
    unneeded=_unneeded,
)
TRAINER = Patch(
    name="trainer_host_ranks",
    reason="Without use_cpu=True, Trainer gives every host rank the same samples.",
    replaces=("transformers.trainer:DEFAULT_CALLBACKS",),
    apply=_prepare_trainer,
    after="transformers.trainer",
    unneeded=_unneeded,
)
