"""System libraries that each load, or each work, and yet not together."""

import os
import shlex
from pathlib import Path

from ds_xpu.commands.findings import Check, fix
from ds_xpu.report.checks.blame import Culprit, Symptom
from ds_xpu.report.checks.drivers import install_command
from ds_xpu.report.machine import Machine

_ABOVE_THE_DRIVER = ("sycl.adapters", "torch.devices", "torch.compute", "deepspeed.import")
# Drivers up to mid-2024 crash the SYCL runtime under the loaders that came after them.
_LAST_OLD_DRIVER_API, _FIRST_NEW_LOADER_API = [1, 3], [1, 12]


def libstdcxx(machine: Machine) -> Check:
    facts = machine.probe("libraries").facts
    if "libstdcxx" not in facts:
        return Check("level-zero.libstdcxx", "skip", "No library that needs it loaded.")
    path = Path(facts["libstdcxx"])
    if "too_old_for" not in facts:
        return Check("level-zero.libstdcxx", "ok", str(path))
    prefix = path.parent.parent
    if (prefix / "conda-meta").is_dir():
        command = f"conda install --prefix {shlex.quote(str(prefix))} -c conda-forge libstdcxx-ng"
        advice = fix("It is conda's, and hides the system's. Upgrade it:", command)
    elif any(_is_in(path, entry) for entry in os.environ.get("LD_LIBRARY_PATH", "").split(":")):
        advice = f"Take {path.parent} off LD_LIBRARY_PATH, or load a newer gcc module."
    else:
        advice = "Install the driver's packages for this Linux release, or a newer libstdc++."
    summary = f"{path} is too old for {facts['too_old_for']}, which needs {facts['needs']}."
    explains = ("level-zero.loader", "level-zero.driver", "opencl.driver", *_ABOVE_THE_DRIVER)
    return Culprit("level-zero.libstdcxx", "fail", summary, advice, explains=explains)


def versions(machine: Machine) -> Check:
    facts = machine.probe("libraries").facts
    if not facts.get("driver_apis") or "loader_api" not in facts:
        return Check("level-zero.versions", "skip", "There is no loader and driver to compare.")
    loader, oldest = facts["loader_api"], min(facts["driver_apis"])
    summary = (
        f"Loader {_dotted(facts['loader_version'])} is for Level Zero {_dotted(loader)}, "
        f"and the driver for {_dotted(oldest)}."
    )
    advice = fix(
        "Upgrade both from Intel's repository (https://dgpu-docs.intel.com):",
        *(install_command(machine, part) for part in ("loader", "driver")),
    )
    torch = machine.probe("torch")
    # The two are numbered apart, so most differences are harmless until something crashes.
    if (
        loader != oldest
        and torch.crashed
        and "version" in torch.facts
        and "devices" not in torch.facts
    ):
        summary += f" That is the likely cause of this: {torch.problem}"
        return Culprit("level-zero.versions", "fail", summary, advice, explains=_ABOVE_THE_DRIVER)
    if loader < oldest or (oldest <= _LAST_OLD_DRIVER_API and loader >= _FIRST_NEW_LOADER_API):
        summary += " Releases so far apart can crash torch."
        return Symptom("level-zero.versions", "warn", summary, advice, causes=("sycl.adapters",))
    return Check("level-zero.versions", "ok", summary)


def _is_in(library: Path, entry: str) -> bool:
    return bool(entry) and Path(entry, "libstdc++.so.6").resolve() == library


def _dotted(version: list[int]) -> str:
    return ".".join(map(str, version))
