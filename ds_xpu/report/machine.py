"""Everything that is known about this machine, before any of it is judged."""

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata
from pathlib import Path

import psutil

from ds_xpu import settings
from ds_xpu.commands.child import Facts
from ds_xpu.commands.children import Outcome, Probe, run_probes
from ds_xpu.hardware import masks, pci
from ds_xpu.report.probes.companions import COMPANIONS
from ds_xpu.runtime.errors import KernelError
from ds_xpu.runtime.install import find_runtime

_CONTAINER_MARKS = (
    ".dockerenv",
    "run/.containerenv",
    ".singularity.d",
    "run/secrets/kubernetes.io",
)


@dataclass(frozen=True)
class Machine:
    root: Path  # holds sys, dev and proc
    ram: int
    outcomes: dict[str, Outcome]

    def probe(self, name: str) -> Outcome:
        return self.outcomes.get(name) or Outcome({})

    @cached_property
    def gpus(self) -> list[pci.Gpu]:
        return pci.intel_gpus(self.root / "sys")

    @property
    def training_gpus(self) -> list[pci.Gpu]:
        """An integrated GPU beside a discrete one is never used, so its faults do not matter."""
        return [gpu for gpu in self.gpus if gpu.discrete] or self.gpus

    @cached_property
    def node_errors(self) -> dict[str, OSError | None]:
        """By PCI address, why the GPU's render node does not open."""
        return {
            gpu.address: _open_error(self.root / "dev/dri" / gpu.render_node)
            for gpu in self.gpus
            if gpu.render_node
        }

    @cached_property
    def kernel(self) -> str:
        release = self.root / "proc/sys/kernel/osrelease"
        return release.read_text().strip() if release.exists() else os.uname().release

    @property
    def is_wsl(self) -> bool:
        return "microsoft" in self.kernel.lower()

    @property
    def in_container(self) -> bool:
        return any(os.path.exists(self.root / mark) for mark in _CONTAINER_MARKS)

    @property
    def all_devices(self) -> list[Facts]:
        """What Level Zero lists without a mask."""
        return self.probe("level_zero").facts.get("devices", [])

    @property
    def masked_devices(self) -> list[Facts]:
        """What Level Zero lists under the user's mask."""
        outcome = self.outcomes.get("level_zero_masked")
        return outcome.facts.get("devices", []) if outcome else self.all_devices

    @property
    def torch_devices(self) -> list[Facts]:
        return self.probe("torch").facts.get("devices", [])

    def usable(self, devices: list[Facts]) -> list[Facts]:
        """Those of Level Zero's devices that a rank may be put on."""
        has_discrete = any(gpu.discrete for gpu in self.gpus) or not all(
            device["integrated"] for device in self.all_devices
        )
        return [device for device in devices if not (has_discrete and device["integrated"])]


def host_devices() -> int:
    """How many host devices are asked for. A malformed number is `env.settings`'s to report."""
    try:
        return settings.host_devices()
    except ValueError:
        return 0


def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def planned_probes() -> dict[str, Probe]:
    mode = {"host_mode": host_devices() > 0}
    probes = {
        "deepspeed": Probe("accelerator"),
        "torch": Probe("pytorch", mode),
        "cpu": Probe("cpu"),
        "pidfd": Probe("pidfd"),
        "compilers": Probe("compilers"),
        "triton": Probe("triton"),
        "opencl": Probe("opencl", mode, {masks.MASK: None}),
        "level_zero": Probe("level_zero", variables={masks.MASK: None}),
    }
    if os.environ.get(masks.MASK):
        probes["level_zero_masked"] = Probe("level_zero")
    if any(map(installed_version, COMPANIONS)):
        probes["companions"] = Probe("companions")
    sycl = None
    with suppress(KernelError):
        sycl = str(find_runtime().library)
        probes["sycl"] = Probe("sycl", {"library": sycl}, {masks.MASK: None})
    return probes | {"libraries": Probe("libraries", {"sycl": sycl}, {masks.MASK: None})}


def examine(timeout: float) -> Machine:
    return Machine(Path("/"), psutil.virtual_memory().total, run_probes(planned_probes(), timeout))


def _open_error(node: Path) -> OSError | None:
    try:
        os.close(os.open(node, os.O_RDWR))
    except OSError as error:
        return error
    return None
