"""What XPUs and host devices have in common: ops, launching and profiler ranges."""

import sys
from abc import abstractmethod
from collections.abc import MutableMapping, Sequence
from importlib.util import find_spec
from os import environ
from types import ModuleType
from typing import Any

import torch
from deepspeed.accelerator.abstract_accelerator import DeepSpeedAccelerator

from ds_xpu import notices
from ds_xpu.accelerator.ranges import RANGES
from ds_xpu.hardware.devices import Devices
from ds_xpu.hardware.masks import MASK
from ds_xpu.launch import defaults, rank
from ds_xpu.launch.forwarding import forwarded
from ds_xpu.launch.placement import Placement

# The runner deletes the first variable that we name and misreads its value, so this one stands in
# front of the user's mask.
_SLOTS = "_DS_XPU_SLOTS"


class SharedAccelerator(DeepSpeedAccelerator):
    @abstractmethod
    def _devices(self) -> Devices: ...

    @abstractmethod
    def _backend(self) -> str: ...

    @abstractmethod
    def _take_device(self, placement: Placement) -> None: ...

    def device_count(self) -> int:
        # ZeRO++ takes this for the number of ranks on the node.
        placement = rank.current_placement()
        if placement and placement.local_size and not rank.may_be_a_launcher(placement):
            return placement.local_size
        return len(self._devices().entries)

    def communication_backend_name(self) -> str:
        # DeepSpeed asks this just before it makes the process group, and has no other hook there.
        placement = rank.current_placement()
        if placement and not torch.distributed.is_initialized():
            self._prepare_for_group(placement)
        return self._backend()

    def _prepare_for_group(self, placement: Placement) -> None:
        ranks = placement.least_local_size
        self._devices().require(ranks, f"The job has {ranks} ranks here, which share one mask")
        self._take_device(placement)
        if "MASTER_ADDR" not in environ and not find_spec("mpi4py"):
            notices.warn(
                "this job spans nodes, and nothing says where rank 0 is. "
                "Export MASTER_ADDR as the name of the first node."
            )

    def visible_devices_envs(self) -> list[str]:
        return [_SLOTS, MASK]

    def set_visible_devices_envs(
        self, current_env: MutableMapping[str, str], local_accelerator_ids: Sequence[int]
    ) -> None:
        self._devices().assign(current_env, local_accelerator_ids)
        current_env[_SLOTS] = ",".join(map(str, local_accelerator_ids))

    def export_envs(self) -> list[str]:
        return [*super().export_envs(), *forwarded(defaults.given(), sys.argv[1:])]

    def op_builder_dir(self) -> str:
        return "ds_xpu.op_builder"

    def get_op_builder(self, class_name: str) -> type:
        # Builders import DeepSpeed, which is only half loaded when the accelerator is made.
        from ds_xpu.op_builder.catalog import builder_class

        return builder_class(class_name)

    def create_op_builder(self, class_name: str) -> Any:
        return self.get_op_builder(class_name)()

    def random(self) -> ModuleType:
        return torch.random  # callers want fork_rng, which torch.xpu.random lacks

    def supported_dtypes(self) -> list[torch.dtype]:
        half = [torch.half] if self.is_fp16_supported() else []
        return [torch.float, *half, torch.bfloat16]

    def range_push(self, msg: str, domain: Any = None, category: Any = None) -> None:
        RANGES.push(msg)

    def range_pop(self, domain: Any = None) -> None:
        RANGES.pop()
