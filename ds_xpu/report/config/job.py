"""What the user says of the job that a config is for."""

from dataclasses import dataclass
from typing import NamedTuple

from ds_xpu.report.findings import GIB


class Device(NamedTuple):
    name: str
    memory: int
    allocation_cap: int | None = None


DEVICES = {
    "a770": Device("Arc A770", 16 * GIB, allocation_cap=4 * GIB - 8192),
    "b580": Device("Arc B580", 12 * GIB),
    "b60": Device("Arc Pro B60", 24 * GIB),
    "max1100": Device("Max 1100", 48 * GIB),
    "max1550": Device("Max 1550 tile", 64 * GIB),
}
_MOST_DEVICES_ON_A_NODE = 16  # eight Max 1550 cards


@dataclass(frozen=True)
class Job:
    params: int | None = None
    gpus: int | None = None
    nodes: int | None = None
    device: str | None = None

    @property
    def may_be_on_one_node(self) -> bool:
        return self.nodes == 1 if self.nodes else (self.gpus or 1) <= _MOST_DEVICES_ON_A_NODE
