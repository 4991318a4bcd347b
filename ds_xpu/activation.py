"""Which accelerator DeepSpeed gets and why, and the steps that the import hook runs."""

import os
import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Literal

from ds_xpu import settings
from ds_xpu.hardware import devices, pci
from ds_xpu.launch import defaults, legacy, rank
from ds_xpu.launch.collectives import library_variables


@dataclass(frozen=True)
class Choice:
    kind: Literal["xpu", "host"] | None  # None leaves DeepSpeed alone
    reason: str


def choose() -> Choice:
    """Raises ValueError if one of the variables that decide this is malformed."""
    if asked := asked_for():
        return asked

    import torch

    if not _is_xpu_build(torch):
        return Choice(None, f"torch {torch.__version__} is not an XPU build")
    devices.check_filters()
    if torch.xpu.is_available():
        return Choice("xpu", f"torch sees {torch.xpu.device_count()} XPU(s)")
    # Stepping aside here would let a mistyped mask move the job to the CPU.
    if (filters := devices.filters(os.environ)) and devices.count_unfiltered_xpus():
        return Choice("xpu", f"this machine has XPUs, though {filters} hides them all")
    return Choice(None, "torch sees no XPU")


def asked_for() -> Choice | None:
    """The choice that the variables make, if they make one. It looks for no devices."""
    if settings.flag("DS_XPU_DISABLE"):
        return Choice(None, "DS_XPU_DISABLE is set")
    if (name := os.environ.get("DS_ACCELERATOR", "xpu")) != "xpu":
        return Choice(None, f"DS_ACCELERATOR={name} names another accelerator")
    if count := settings.host_devices():
        return Choice("host", f"DS_XPU_HOST_DEVICES={count} asks for host devices")
    return None


def may_be_chosen() -> bool:
    """As far as can be told without looking for devices."""
    asked = asked_for()
    return bool(asked.kind) if asked else _is_xpu_build(sys.modules["torch"])


def _is_xpu_build(torch: ModuleType) -> bool:
    # This runs inside every `import torch`, so it must hold for releases without torch.xpu too.
    return getattr(getattr(torch, "_C", None), "_has_xpu", False)


def after_torch(torch: ModuleType) -> None:
    """Ready a rank, whether or not it goes on to import DeepSpeed.

    This looks for no devices: that would fix the mask, which a script may still want to change.
    """
    if settings.flag("DS_XPU_MAP_CUDA") and (asked_for() or not may_be_chosen()):
        rank.warn_once_per_job("MAP_CUDA", f"DS_XPU_MAP_CUDA maps nothing: {choose().reason}.")
    if not may_be_chosen():
        return
    placement = rank.current_placement()
    # A scheduler's only task is as likely to be a shell, or to start ranks of its own.
    if placement is None or (placement.world_size == 1 and placement.launcher != "torch"):
        defaults.add(library_variables(defaults.given()))  # for ranks that the script starts
        return
    rank.export_variables(placement)
    if not asked_for():
        torch.xpu._lazy_call(rank.on_xpu_start)


def after_deepspeed(real_accelerator: ModuleType) -> None:
    """Set the accelerator before DeepSpeed binds its op builders, which it does once."""
    choice = choose()
    if choice.kind is None:
        if not asked_for():
            _warn_of_unseen_gpu(choice.reason)
        return

    # Before our classes load, since the ones that they extend import oneCCL's bindings.
    if blocked := legacy.block_mismatched():
        rank.warn_once_per_job("LEGACY", legacy.removal_advice(blocked))
    if choice.kind == "host":
        from ds_xpu.accelerator.host import HostAccelerator

        real_accelerator.set_accelerator(HostAccelerator())
    else:
        legacy.load_matching()
        from ds_xpu.accelerator.xpu import XpuAccelerator

        real_accelerator.set_accelerator(XpuAccelerator())


def _warn_of_unseen_gpu(reason: str) -> None:
    import torch

    cards = [gpu for gpu in pci.intel_gpus() if gpu.discrete]
    if cards and not torch.accelerator.is_available():
        rank.warn_once_per_job(
            "UNSEEN_GPU",
            f"this machine has an Intel {cards[0].model}, but {reason}, so DeepSpeed will run on "
            "the CPU. Run ds_xpu_report for the cause and the fix.",
        )
