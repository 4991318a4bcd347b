"""Intel GPUs on the PCI bus, read from sysfs. Needs no driver and no permission."""

from dataclasses import dataclass
from pathlib import Path

from ds_xpu.hardware import cards

SYSFS = Path("/sys")
_INTEL = 0x8086
_DISPLAY_CLASS = 0x03


@dataclass(frozen=True)
class Gpu:
    address: str
    id: int
    record: cards.Model | None  # None for a model that is too old or too new for the table
    driver: str | None  # the kernel driver bound to it
    local_cpus: frozenset[int]
    render_node: str | None  # its name under /dev/dri

    @property
    def model(self) -> str:
        return self.record.name if self.record else f"GPU {self.id:04x}"

    @property
    def discrete(self) -> bool:
        if self.record:
            return self.record.family.discrete
        # Integrated graphics always sit at 00:02. A virtual machine may put a card there too.
        return not self.address.startswith("0000:00:02.")

    @property
    def suits_torch(self) -> bool:
        """Unknown integrated graphics are taken to be too old, and an unknown card to be new."""
        return self.record is not None or self.discrete

    @property
    def tiles(self) -> int:
        return self.record.tiles if self.record else 1

    @property
    def fp64(self) -> bool | None:
        return self.record.family.fp64 if self.record else None


def intel_gpus(sysfs: Path = SYSFS) -> list[Gpu]:
    """In Level Zero's order: discrete cards first, then by address."""
    gpus = map(_describe, filter(_is_intel_gpu, sysfs.glob("bus/pci/devices/*")))
    return sorted(gpus, key=lambda gpu: (not gpu.discrete, gpu.address))


def parse_cpu_list(text: str) -> frozenset[int]:
    """The kernel's list format, such as `0-51,104-155`."""
    spans = (span.split("-") for span in text.strip().split(",") if span)
    return frozenset(cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1))


def _is_intel_gpu(device: Path) -> bool:
    if _number(device / "vendor") != _INTEL:
        return False
    # Crescent Island's PCI class may not be a display's.
    known = cards.by_id(_number(device / "device")) is not None
    return known or _number(device / "class") >> 16 == _DISPLAY_CLASS


def _describe(device: Path) -> Gpu:
    pci_id = _number(device / "device")
    driver = device / "driver"
    return Gpu(
        address=device.name,
        id=pci_id,
        record=cards.by_id(pci_id),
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
