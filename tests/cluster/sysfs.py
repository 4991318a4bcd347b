"""A sysfs tree with PCI devices of the test's choosing."""

MAX_1550, MAX_1100, A770, B580, METEOR_LAKE = 0x0BD5, 0x0BDA, 0x56A0, 0xE20B, 0x7D55
INTEGRATED_SLOT = "0000:00:02.0"


def add_device(root, address, pci_id, *, vendor=0x8086, kind=0x030000, cpus="0-3", driver="i915"):
    device = root / "bus/pci/devices" / address
    (device / "drm/renderD128").mkdir(parents=True)
    for name, number in ("vendor", vendor), ("device", pci_id), ("class", kind):
        (device / name).write_text(f"{number:#06x}\n")
    (device / "local_cpulist").write_text(f"{cpus}\n")
    if driver:
        (device / "driver").symlink_to(f"../../drivers/{driver}")
