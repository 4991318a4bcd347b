"""The devices that a job may use on this node, and the mask that gives workers some of them."""

import os
import subprocess
import sys
from collections.abc import Mapping, MutableMapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any

from ds_xpu import settings
from ds_xpu.hardware import masks, pci
from ds_xpu.hardware.masks import HIERARCHY, MASK, PCI_ORDER
from ds_xpu.hardware.selector import SELECTOR, parse_selector, selected, without_numbers

# More than any node has. Which of these exist is torch's to say: sysfs also lists the cards that a
# container or a scheduler has shut away, and Level Zero does not number those.
_ANY_CARDS = [2] * 128


class DeviceError(RuntimeError):
    """The job asks for devices that it cannot have."""


@dataclass(frozen=True)
class Devices:
    noun: str
    entries: list[str]  # by slot, the mask that selects that device alone
    how_to_get_more: str

    def require(self, count: int, request: str) -> None:
        if count <= len(self.entries):
            return
        limits = filters(os.environ) or f"{MASK} unset"
        raise DeviceError(
            f"{request}, but {os.uname().nodename} offers {len(self.entries)} {self.noun}(s) with "
            f"{limits}. Ask for fewer, or {self.how_to_get_more}."
        )

    def assign(self, environ: MutableMapping[str, str], slots: Sequence[int]) -> None:
        """Narrow `environ` so that a worker sees just these slots, numbered from 0."""
        if not slots:
            raise DeviceError("A host has no slots. Take it out of the hostfile.")
        listed = ",".join(map(str, slots))
        self.require(max(slots) + 1, f"The job asks for {len(slots)} device(s), in slots {listed}")

        selector = environ.get(SELECTOR, "")
        if any(each.splits_cards for each in parse_selector(selector)):
            if len(slots) < len(self.entries):
                raise DeviceError(
                    f"{SELECTOR}={selector} splits cards in a way that a mask cannot narrow. "
                    f"Use all {len(self.entries)} devices, or unset it and set {HIERARCHY}=FLAT."
                )
            environ.setdefault(MASK, "")
            return
        environ[MASK] = ",".join(self.entries[slot] for slot in slots)
        if selector:
            environ[SELECTOR] = without_numbers(selector)


def filters(environ: Mapping[str, str]) -> str:
    """The settings that hide devices, as the user wrote them; empty if there are none."""
    if not (environ.get(MASK) or environ.get(SELECTOR)):
        return ""
    names = (MASK, SELECTOR, HIERARCHY)
    return " and ".join(f"{name}={environ[name]}" for name in names if environ.get(name))


def check_filters() -> None:
    """Call before anything loads SYCL, which aborts the process on text that it cannot read."""
    masks.parse_mask(os.environ.get(MASK, ""))
    masks.hierarchy(os.environ)
    parse_selector(os.environ.get(SELECTOR, ""))
    if os.environ.get(SELECTOR) == "":
        raise ValueError(f"{SELECTOR} is set but empty, which SYCL refuses. Unset it.")


def host_devices() -> Devices:
    total = settings.host_devices()
    entries = masks.masked_devices(
        os.environ.get(MASK, ""), masks.hierarchy(os.environ), [1] * total
    )
    if not entries:
        raise _none_selected(total, "host device")
    wider = f"widen {MASK}" if len(entries) < total else "raise DS_XPU_HOST_DEVICES"
    return Devices("host device", entries, wider)


def xpu_devices() -> Devices:
    gpus = pci.intel_gpus()
    mixed = len({gpu.discrete for gpu in gpus}) == 2
    if mixed and os.environ.get(PCI_ORDER, "0") != "0":
        raise DeviceError(
            f"{PCI_ORDER} numbers the integrated GPU among the discrete ones, so a rank could land "
            "on it. Unset that variable."
        )
    count = _count_xpus()
    if not count:
        raise _none_selected(count_unfiltered_xpus(), "XPU")
    if mixed:
        _refuse_integrated(gpus)

    selector = os.environ.get(SELECTOR, "")
    if any(each.splits_cards for each in parse_selector(selector)):
        entries = [str(index) for index in range(count)]
    else:
        # Integrated GPUs and entries out of range come last, so torch's count cuts both off.
        entries = visible(masks.hierarchy(os.environ, gpus), _ANY_CARDS)[:count]
    wider = "widen that choice" if filters(os.environ) else "run ds_xpu_report if some are missing"
    return Devices("XPU", entries, wider)


def visible(mode: str, tiles_per_card: Sequence[int]) -> list[str]:
    """What this process's mask and selector leave of these cards."""
    masked = masks.masked_devices(os.environ.get(MASK, ""), mode, tiles_per_card)
    return selected(os.environ.get(SELECTOR, ""), masked)


def count_unfiltered_xpus() -> int:
    """Level Zero reads its mask once per process, so it takes another process to look past it."""
    environ = {name: value for name, value in os.environ.items() if name not in (MASK, SELECTOR)}
    command = [sys.executable, "-c", "import torch; print(torch.xpu.device_count())"]
    child = subprocess.run(command, env=environ, capture_output=True, text=True, timeout=120)
    return 0 if child.returncode else int(child.stdout.split()[-1])


def _count_xpus() -> int:
    import torch

    # Until it has started, torch counts through Sysman, which ignores the selector.
    if os.environ.get(SELECTOR) and torch.xpu.is_available():
        if not visible("FLAT", _ANY_CARDS) and not visible("COMPOSITE", _ANY_CARDS):
            return 0
        try:
            torch.xpu.init()
        except RuntimeError as error:
            if "No XPU devices" not in str(error):
                raise
            return 0
    return torch.xpu.device_count()


def _refuse_integrated(gpus: list[pci.Gpu]) -> None:
    """torch turns to the integrated GPU, without a word, when it can see no discrete one."""
    import torch

    device = torch.xpu.get_device_properties(0)
    if any(gpu.id == device.device_id and not gpu.discrete for gpu in gpus):
        limits = filters(os.environ)
        fix = f"Change {limits} to include it" if limits else "Run ds_xpu_report to learn why"
        raise DeviceError(
            f"torch sees only the integrated {device.name}, not the {gpus[0].model} beside it. "
            f"{fix}."
        )


def _none_selected(total: int, noun: str) -> DeviceError:
    if not total:
        return DeviceError(f"torch sees no {noun}. Run ds_xpu_report to learn why.")
    fix = f"Unset it, or name devices from 0 to {total - 1}"
    if "." in os.environ.get(MASK, ""):
        fix += f"; card.tile entries need {HIERARCHY}=COMPOSITE"
    return DeviceError(
        f"{filters(os.environ)} selects none of the {total} {noun}(s) on {os.uname().nodename}. "
        f"{fix}."
    )


def default_stream(device: Any = None) -> Any:
    """torch.xpu has no name for its default stream, but every thread starts on it."""
    import torch

    return _first_stream(torch.xpu.current_stream, torch.xpu.current_stream(device).device)


@cache
def _first_stream(current_stream: Any, device: Any) -> Any:
    with ThreadPoolExecutor(1) as new_thread:
        return new_thread.submit(current_stream, device).result()
