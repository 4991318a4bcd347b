"""ZE_AFFINITY_MASK and ZE_FLAT_DEVICE_HIERARCHY, read as Intel's Level Zero driver reads them."""

import re
from collections.abc import Mapping, Sequence

from ds_xpu.hardware.pci import Gpu

MASK = "ZE_AFFINITY_MASK"
HIERARCHY = "ZE_FLAT_DEVICE_HIERARCHY"
PCI_ORDER = "ZE_ENABLE_PCI_ID_DEVICE_ORDER"
HIERARCHIES = ("FLAT", "COMPOSITE", "COMBINED")

# No leading zeros: the driver would read 010 as eight and torch as ten.
_ENTRY = re.compile(r"(0|[1-9][0-9]{0,8})(?:\.(0|[1-9][0-9]{0,8}))?")


def parse_mask(mask: str) -> list[tuple[int, int | None]]:
    """Each entry as (device, tile or None). An empty mask has no entries and hides nothing."""
    entries = []
    for text in filter(None, mask.split(",")):
        match = _ENTRY.fullmatch(text.strip())
        if not match:
            raise ValueError(
                f"{MASK}={mask!r} has the entry {text!r}, which is not a device number. "
                "Write plain numbers with commas between them, such as 0,1 (or 0.1 for a tile)."
            )
        entries.append((int(match[1]), int(match[2]) if match[2] else None))
    return entries


def hierarchy(environ: Mapping[str, str], gpus: Sequence[Gpu] = ()) -> str:
    """The mode in force. The driver's default depends on the hardware."""
    mode = environ.get(HIERARCHY, "")
    if not mode:
        flat = any(gpu.record and gpu.record.family.hierarchy == "FLAT" for gpu in gpus)
        return "FLAT" if flat else "COMPOSITE"
    if mode not in HIERARCHIES:
        raise ValueError(
            f"{HIERARCHY}={mode!r} would be ignored by Level Zero. "
            f"Set it to one of {', '.join(HIERARCHIES)}, in capitals."
        )
    return mode


def masked_devices(mask: str, mode: str, tiles_per_card: Sequence[int]) -> list[str]:
    """The devices that the mask leaves, in order, each as the mask that selects it alone.

    As in the driver, the order of entries means nothing and entries out of range are skipped.
    """
    entries = parse_mask(mask)
    if mode != "COMPOSITE":
        tiles = range(sum(tiles_per_card))
        return [str(tile) for tile in tiles if not entries or (tile, None) in entries]

    devices = []
    for card, tile_count in enumerate(tiles_per_card):
        if not entries or (card, None) in entries:
            devices.append(str(card))
        elif parts := [f"{card}.{tile}" for tile in range(tile_count) if (card, tile) in entries]:
            devices.append(",".join(parts))
    return devices
