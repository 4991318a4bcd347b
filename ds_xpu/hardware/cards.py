"""One record for each model of Intel GPU that torch supports.

Ids are from Intel's compute runtime and from Linux. Memory and bandwidth are the published
specifications. The installer reads this before anything is installed: it needs only Python.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

_GIB = 2**30
REPORTED_SHARE = 0.944  # the driver keeps the rest: 15.11 GiB of an A770's 16


@dataclass(frozen=True)
class Family:
    """What the models of one chip have in common."""

    name: str
    discrete: bool
    kernel_driver: str
    fp64: bool = True
    hierarchy: str = "COMPOSITE"  # Level Zero's default
    allocation_cap: int | None = None  # the bytes of the largest tensor, if less than the memory


@dataclass(frozen=True)
class Model:
    key: str | None  # its name on a command line; None where the memory is shared or unknown
    name: str
    family: Family
    ids: Sequence[int]
    memory_gib: int | None = None  # of one tile, which is what a rank gets
    bandwidth_gbps: int | None = None  # the peak of one tile
    tiles: int = 1

    @property
    def memory(self) -> int | None:
        """What torch reports, which is less than the published size."""
        return self.memory_gib and int(self.memory_gib * _GIB * REPORTED_SHARE)


MAX = Family("Ponte Vecchio", True, "i915", hierarchy="FLAT")
ALCHEMIST = Family("Alchemist", True, "i915", fp64=False, allocation_cap=4 * _GIB - 8192)
BATTLEMAGE = Family("Battlemage", True, "xe")
CRESCENT_ISLAND = Family("Crescent Island", True, "xe")


def _integrated(name: str, kernel_driver: str, *ids: int) -> Model:
    return Model(None, f"{name} graphics", Family(name, False, kernel_driver), ids)


# The first row with an id is its model, so each family ends with a row for the rest of its ids.
MODELS = (
    Model("max1550", "Data Center GPU Max 1550", MAX, (0x0BD4, 0x0BD5, 0x0BD6), 64, 1638, tiles=2),
    Model(None, "Data Center GPU Max 1450", MAX, (0x0B69,), tiles=2),
    Model("max1350", "Data Center GPU Max 1350", MAX, (0x0BD7, 0x0BD8), 48, 1229, tiles=2),
    Model("max1100", "Data Center GPU Max 1100", MAX, (0x0BD9, 0x0BDA, 0x0BDB, 0x0B6E), 48, 1229),
    Model(None, "Data Center GPU Max", MAX, (0x0BD0,), tiles=2),
    Model("flex170", "Data Center GPU Flex 170", ALCHEMIST, (0x56C0, 0x56C2), 16, 576),
    Model("flex140", "Data Center GPU Flex 140", ALCHEMIST, (0x56C1,), 6, 168),  # two on a card
    Model("a770", "Arc A770", ALCHEMIST, (0x56A0,), 16, 560),  # an 8 GiB edition has the same id
    Model("a770m", "Arc A770M", ALCHEMIST, (0x5690,), 16, 512),
    Model("a750", "Arc A750", ALCHEMIST, (0x56A1,), 8, 512),
    Model("a580", "Arc A580", ALCHEMIST, (0x56A2,), 8, 512),
    Model("a380", "Arc A380", ALCHEMIST, (0x56A5,), 6, 186),
    Model("a310", "Arc A310", ALCHEMIST, (0x56A6,), 4, 124),
    Model("a60", "Arc Pro A60", ALCHEMIST, (0x56B3,), 12, 384),
    Model("a50", "Arc Pro A40/A50", ALCHEMIST, (0x56B1,), 6, 192),
    Model(None, "Arc A-series", ALCHEMIST, (*range(0x4F80, 0x4F89), *range(0x5690, 0x56C0))),
    Model("b580", "Arc B580", BATTLEMAGE, (0xE209, 0xE20B), 12, 456),
    Model("b570", "Arc B570", BATTLEMAGE, (0xE20C,), 10, 380),
    Model("b70", "Arc Pro B70", BATTLEMAGE, (0xE223,), 32, 608),
    Model("b65", "Arc Pro B65", BATTLEMAGE, (0xE222,), 32, 608),
    Model("b60", "Arc Pro B60", BATTLEMAGE, (0xE211,), 24, 456),
    Model("b50", "Arc Pro B50", BATTLEMAGE, (0xE212,), 16, 224),
    Model(
        None, "Arc B-series", BATTLEMAGE, (0xE202, 0xE20D, 0xE210, 0xE215, 0xE216, 0xE220, 0xE221)
    ),
    Model(None, "Crescent Island", CRESCENT_ISLAND, range(0x674C, 0x6752)),
    _integrated("Meteor Lake", "i915", 0x7D40, 0x7D45, 0x7D55, 0x7DD5),
    _integrated("Arrow Lake", "i915", 0x7D41, 0x7D51, 0x7D67, 0x7DD1),
    _integrated("Lunar Lake", "xe", 0x6420, 0x64A0, 0x64B0),
    _integrated(
        "Panther Lake", "xe", *range(0xB080, 0xB088), 0xB08F, 0xB090, 0xB0A0, 0xB0A1, 0xB0B0
    ),
    _integrated("Wildcat Lake", "xe", 0xFD80, 0xFD81),
    _integrated(
        "Nova Lake", "xe", *range(0xD740, 0xD746), 0xD74A, 0xD74B, *range(0xD750, 0xD758), 0xD75F
    ),
)


class Rates(NamedTuple):
    """In GB/s, and in TFLOPS of bf16. `link` is the bus bandwidth of a collective."""

    matmul: float
    memory: float
    host: float
    link: float
    mirrored: float = 0  # the RAM that a byte on a card takes while several cards are visible


# The published peak of bf16 products, and the GB/s of the card's PCIe slot.
_PEAKS = {
    "max1550": (419, 63),
    "max1100": (355, 63),
    "a770": (131, 31.5),
    "b580": (117, 15.8),
    "b570": (101, 15.8),
    "b70": (183, 63),
    "b60": (98, 31.5),
}
_MATMUL_SHARE, _PCIE_SHARE = 0.75, 0.85  # of the peaks, as owners measure them
_FASTEST_LINK = 27  # four B60s, in Intel's own server
_FLOPS_FOR_A_BYTE = 230  # for a card whose peak is not listed


def published_rates(model: Model | None) -> Rates:
    """An unknown card is taken for a B580."""
    memory = (model and model.bandwidth_gbps) or 456
    matmul, slot = _PEAKS.get((model and model.key) or "", (memory * _FLOPS_FOR_A_BYTE / 1e3, 15.8))
    host = slot * _PCIE_SHARE
    mirrored = bool(model and model.family is BATTLEMAGE)  # on some drivers; the self-test measures
    return Rates(matmul * _MATMUL_SHARE, memory, host, min(host, _FASTEST_LINK), float(mirrored))


BY_KEY = {model.key: model for model in MODELS if model.key}


def by_id(pci_id: int) -> Model | None:
    return next((model for model in MODELS if pci_id in model.ids), None)


def by_name(text: str) -> Model:
    """The card that a user means by "b60", "Arc Pro B60" or "Max 1550". Raises ValueError."""
    for model in BY_KEY.values():
        if _bare(text) in (model.key, _bare(model.name)):
            return model
    raise ValueError(f"{text!r} is not a known card. Choose from {', '.join(BY_KEY)}.")


def _bare(name: str) -> str:
    return re.sub(r"intel|arc|pro|data.?center|gpu|graphics|\((r|tm)\)|[\W_]", "", name.lower())
