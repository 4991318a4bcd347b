"""Whether ranks did the same things, found with a SUM all-reduce of small whole numbers."""

import zlib
from typing import Any

import torch
from deepspeed import comm as dist

from ds_xpu.zero.step.norm import current_device
from ds_xpu.zero.step.readback import Readback, expecting, moves_data

OTHER_PATHS = (
    "The ranks used different parameters, or used them in another order, so ZeRO would add one "
    "parameter's gradient to another's. No weight has changed. Make every rank run the same "
    "modules in the same order, or use ZeRO-0."
)


class Checksum:
    """A checksum of a sequence of events."""

    def __init__(self) -> None:
        self._checksum = 0

    def add(self, event: object) -> None:
        self._checksum = zlib.crc32(f"{event!r},".encode(), self._checksum)

    def check(self, group: Any, readback: Readback, problem: str) -> None:
        """Raises when `readback` is read, if the group's trails differ. Starts a new trail."""
        digits, self._checksum = list(self._checksum.to_bytes(4, "little")), 0
        ranks = dist.get_world_size(group=group)
        if ranks > 1:
            sums = torch.tensor(digits, dtype=torch.float32).to(current_device(), non_blocking=True)
            readback.ask(sums, expecting([digit * ranks for digit in digits], problem), (group,))


def ranks_agree(value: object, group: Any = None) -> bool:
    """Whether every rank of the group has a value with this `repr`. It waits for the device."""
    digits = zlib.crc32(repr(value).encode()).to_bytes(4, "little")
    ours = torch.tensor(list(digits), dtype=torch.float32, device=current_device())
    everyone = ours.new_empty(dist.get_world_size(group=group) * len(ours))
    dist.all_gather_into_tensor(everyone, ours, group=group)
    return not moves_data() or bool((everyone.view(-1, len(ours)) == ours).all())
