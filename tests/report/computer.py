"""A computer to break: a sysfs tree, and test drivers behind the real loaders and SYCL runtime.

No torch here is an XPU build, so `report` makes up the torch and DeepSpeed probes' outcomes from
what Level Zero and SYCL really found. test_command.py runs those probes for real.
"""

import multiprocessing
import os
import pwd
from dataclasses import replace

from ds_xpu.commands.children import Outcome, run_probes
from ds_xpu.commands.findings import GIB
from ds_xpu.report.checks import judge
from ds_xpu.report.checks.filters import selected_devices
from ds_xpu.report.machine import Machine, planned_probes
from ds_xpu.report.overview import overview
from tests.rigs import level_zero
from tests.rigs.tools import TOOLS, missing, require_path

REAL_PROBES = ("level_zero", "level_zero_masked", "opencl", "sycl", "libraries")
TORCH = {"version": "2.13.0+xpu", "xpu_build": True, "xccl": True}
ALCF = {
    "CCL_PROCESS_LAUNCHER": "pmix",
    "CCL_ATL_TRANSPORT": "mpi",
    "CCL_KVS_MODE": "mpi",
    "FI_MR_CACHE_MONITOR": "userfaultfd",
    "CCL_OP_SYNC": "1",
    "CCL_ATL_SYNC_COLL": "1",
    "ONEAPI_DEVICE_SELECTOR": "opencl:gpu;level_zero:gpu",
    "ZE_FLAT_DEVICE_HIERARCHY": "FLAT",
    "ZE_ENABLE_PCI_ID_DEVICE_ORDER": "1",
}


class Computer:
    def __init__(self, root, drivers, monkeypatch):
        self.root, self.drivers, self.monkeypatch = root, drivers, monkeypatch
        self.ram = 1024 * GIB
        self.cards = []
        self.outcomes = {
            "cpu": Outcome({"name": "Xeon", "flags": ["avx2"], "cpu_set": [0, 1, 2, 3]}),
            "pidfd": Outcome({"errno": 0}),
            "compilers": Outcome({"cxx": "g++ 12", "sycl": "built in", "libaio": True}),
        }
        self.write("proc/sys/kernel/osrelease", "7.1.0")
        self.level_zero_sees([])

    def plug(self, *cards):
        self.cards = [
            card if card.integrated else replace(card, bus=0x18 + number)
            for number, card in enumerate(cards)
        ]
        for number, card in enumerate(self.cards):
            folder = f"sys/bus/pci/devices/{card.address}"
            self.write(f"{folder}/vendor", "0x8086\n")
            self.write(f"{folder}/class", "0x030000\n")
            self.write(f"{folder}/device", f"{card.id:#06x}\n")
            regions = [(0xA000_0000, 16 << 20), (0, 1), (0x60_0000_0000, card.bar)]
            lines = (
                f"{start:#018x} {start + size - 1:#018x} {0:#018x}\n" for start, size in regions
            )
            self.write(f"{folder}/resource", "".join(lines))
            if card.kernel_driver:
                (self.root / folder / "driver").symlink_to(f"../../drivers/{card.kernel_driver}")
            if card.kernel_driver in ("i915", "xe"):
                self.write(f"{folder}/drm/renderD{128 + number}/dev")
                self.write(f"dev/dri/renderD{128 + number}")
                self.write(f"dev/dri/by-path/pci-{card.address}-render")
        self.level_zero_sees(self.cards)

    def level_zero_sees(self, cards):
        self.set(**level_zero.environment(self.drivers, cards))

    def write(self, path, text=""):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_text(text)
        return self.root / path

    def set(self, **variables):
        for name, value in variables.items():
            if value is None:
                self.monkeypatch.delenv(name, raising=False)
            else:
                self.monkeypatch.setenv(name, str(value))

    def install(self, distribution, version, *requirements):
        """Metadata alone: the report must not need to import a package to judge it."""
        lines = [f"Name: {distribution}", f"Version: {version}"]
        lines += [f"Requires-Dist: {requirement}" for requirement in requirements]
        folder = f"site/{distribution.replace('-', '_')}-{version}.dist-info"
        self.write(f"{folder}/METADATA", "\n".join(lines))
        self.monkeypatch.syspath_prepend(self.root / "site")

    def use_runtime(self, release):
        """Make the real wheels of this release the installed SYCL runtime."""
        (site,) = runtime_libraries(release).glob("python3*/site-packages")
        self.monkeypatch.syspath_prepend(site)
        self.set(PYTHONPATH=site)

    def source_setvars(self, release):
        path = f"{runtime_libraries(release)}:{os.environ['LD_LIBRARY_PATH']}"
        self.set(LD_LIBRARY_PATH=path, SETVARS_COMPLETED=1)

    def torch_fails(self, problem):
        """It lists a device, and then meets `problem`."""
        facts = TORCH | {"devices": [{"name": "GPU"}]}
        self.outcomes["torch"] = Outcome(facts, problem, crashed="crashed" in problem)

    def examine(self, timeout=120):
        probes = {name: probe for name, probe in planned_probes().items() if name in REAL_PROBES}
        outcomes = run_probes(probes, timeout)
        machine = Machine(self.root, self.ram, outcomes)
        started = "level_zero" in machine.probe("sycl").facts.get("backends", [])
        visible = selected_devices(machine) if started else []
        devices = machine.usable(visible) or visible
        names = [f"xpu:{index}" for index in range(len(devices))]
        accelerator = {"kind": "xpu" if devices else None, "ours": bool(devices), "class": "Some"}
        accelerator |= {"imported": True, "reason": "", "backend": "xccl", "count": len(devices)}
        made_up = {
            "torch": Outcome(TORCH | {"devices": devices, "computed_on": names}),
            "deepspeed": Outcome(accelerator),
        }
        return Machine(self.root, self.ram, outcomes | made_up | self.outcomes)

    def report(self, timeout=120):
        return overview(self.examine(timeout))

    def failure_as_nobody(self, node_gid):
        """What a real unprivileged process, in no group, makes of a node of that group."""
        if os.getuid() != 0:
            missing("becoming another user needs root")
        self.plug(level_zero.MAX_1550)
        node = self.root / "dev/dri/renderD128"
        os.chown(node, 0, node_gid)
        node.chmod(0o660)
        self.level_zero_sees([])
        machine = self.examine()
        judge(replace(machine))  # imports what it needs while the folders can still be read
        receiver, sender = multiprocessing.Pipe(duplex=False)

        def as_nobody():
            os.setgroups([])
            os.setuid(pwd.getpwnam("nobody").pw_uid)
            sender.send([check for check in judge(replace(machine)) if check.status == "fail"])

        child = multiprocessing.get_context("fork").Process(target=as_nobody)
        child.start()
        sender.close()
        failures = receiver.recv()
        child.join()
        assert [check.id for check in failures] == ["nodes.access"]
        return failures[0]


def runtime_libraries(release):
    installer = "install-kernels.sh" if release == "2025.3" else "install-report.sh"
    return require_path(TOOLS / f"sycl-{release}/lib", f".ci/{installer}")


def complaints(report):
    """The status of each check that warns or fails."""
    return {check.id: check.status for check in report.checks if check.status in ("warn", "fail")}


def check_of(report, check_id):
    return next(check for check in report.checks if check.id == check_id)


def rows_of(report, key):
    return next(table.rows for table in report.tables if table.key == key)
