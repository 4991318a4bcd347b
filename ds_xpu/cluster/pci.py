"""Intel GPUs on the PCI bus, read from sysfs. Needs no driver and no permission."""

from dataclasses import dataclass
from pathlib import Path

SYSFS = Path("/sys")
_INTEL = 0x8086
_DISPLAY_CLASS = 0x03

# Name, tiles, fp64, PCI ids.
_MODELS = (
    ("Data Center GPU Max 1550", 2, True, (0x0BD4, 0x0BD5, 0x0BD6)),
    ("Data Center GPU Max 1100", 1, True, (0x0BD9, 0x0BDA, 0x0BDB, 0x0B6E)),
    ("Data Center GPU Flex", 1, False, (0x56C0, 0x56C1, 0x56C2)),
    ("Arc A770", 1, False, (0x56A0, 0x5690)),
    ("Arc A-series", 1, False, range(0x5690, 0x56C0)),
    ("Arc B580", 1, True, (0xE209, 0xE20B)),
    ("Arc B570", 1, True, (0xE20C,)),
    ("Arc Pro B50", 1, True, (0xE212,)),
    ("Arc Pro B60", 1, True, (0xE211,)),
    ("Arc Pro B65", 1, True, (0xE222,)),
    ("Arc Pro B70", 1, True, (0xE223,)),
    ("Meteor Lake graphics", 1, True, (0x7D40, 0x7D45, 0x7D55, 0x7DD5)),
    ("Arrow Lake graphics", 1, True, (0x7D41, 0x7D51, 0x7D67, 0x7DD1)),
    ("Lunar Lake graphics", 1, True, (0x6420, 0x64A0, 0x64B0)),
    ("Panther Lake graphics", 1, True, (*range(0xB080, 0xB088), 0xB08F, 0xB090, 0xB0A0, 0xB0B0)),
)


@dataclass(frozen=True)
class Gpu:
    address: str
    id: int
    model: str
    discrete: bool
    tiles: int
    fp64: bool | None  # None for a model that is not in the table
    driver: str | None  # the kernel driver bound to it
    local_cpus: frozenset[int]
    render_node: str | None  # its name under /dev/dri

    @property
    def is_max(self) -> bool:
        return "GPU Max" in self.model


def intel_gpus(sysfs: Path = SYSFS) -> list[Gpu]:
    """In Level Zero's order: discrete cards first, then by address."""
    gpus = [
        _describe(device)
        for device in sysfs.glob("bus/pci/devices/*")
        if _number(device / "vendor") == _INTEL
        and _number(device / "class") >> 16 == _DISPLAY_CLASS
    ]
    return sorted(gpus, key=lambda gpu: (not gpu.discrete, gpu.address))


def parse_cpu_list(text: str) -> frozenset[int]:
    """The kernel's list format, such as `0-51,104-155`."""
    spans = (span.split("-") for span in text.strip().split(",") if span)
    return frozenset(cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1))


def _describe(device: Path) -> Gpu:
    pci_id = _number(device / "device")
    known = next((model[:3] for model in _MODELS if pci_id in model[3]), None)
    model, tiles, fp64 = known or (f"GPU {pci_id:04x}", 1, None)
    # Integrated graphics always sit at 00:02. A virtual machine may put a card there too.
    in_integrated_slot = device.name.startswith("0000:00:02.")
    driver = device / "driver"
    return Gpu(
        address=device.name,
        id=pci_id,
        model=model,
        discrete=not (model.endswith("graphics") if known else in_integrated_slot),
        tiles=tiles,
        fp64=fp64,
        driver=driver.resolve().name if driver.is_symlink() else None,
        local_cpus=parse_cpu_list(_text(device / "local_cpulist")),
        render_node=next((node.name for node in device.glob("drm/renderD*")), None),
    )


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:  # sandboxes hide attributes
        return ""


def _number(path: Path) -> int:
    return int(_text(path) or "0", 16)
