"""ONEAPI_DEVICE_SELECTOR, which SYCL applies to the devices that Level Zero's mask leaves."""

import re
from dataclasses import dataclass
from itertools import pairwise

SELECTOR = "ONEAPI_DEVICE_SELECTOR"

_BACKENDS = ("*", "level_zero", "opencl", "cuda", "hip", "native_cpu", "offload")
_DEVICE = re.compile(r"(\*|cpu|gpu|fpga|[0-9]+)(\.(\*|[0-9]+)){0,2}")


@dataclass(frozen=True)
class Filter:
    discards: bool
    backend: str
    device: str

    def __str__(self) -> str:
        return f"{'!' * self.discards}{self.backend}:{self.device}"

    @property
    def covers_level_zero(self) -> bool:
        return self.backend in ("*", "level_zero")

    @property
    def by_number(self) -> bool:
        return self.covers_level_zero and self.device[0].isdigit()

    @property
    def splits_cards(self) -> bool:
        return self.covers_level_zero and "." in self.device

    def matches(self, index: int) -> bool:
        root = self.device.partition(".")[0]
        return int(root) == index if self.by_number else root in ("*", "gpu")


def parse_selector(selector: str) -> list[Filter]:
    """Raises ValueError for text that SYCL would abort on or misread."""
    filters = []
    for term in filter(None, selector.lower().split(";")):
        backend, _, listed = term.removeprefix("!").partition(":")
        devices = listed.rstrip(",").split(",")
        if backend not in _BACKENDS or not all(map(_DEVICE.fullmatch, devices)):
            raise ValueError(
                f"{SELECTOR}={selector!r} has the term {term!r}, which SYCL cannot read. "
                "Write backend:devices with no spaces, such as level_zero:gpu or level_zero:0,1."
            )
        filters += [Filter(term[0] == "!", backend, device) for device in devices]
    if any(first.discards and not second.discards for first, second in pairwise(filters)):
        raise ValueError(
            f"{SELECTOR}={selector!r} has a term that accepts after one that discards, which SYCL "
            "cannot read. Put the terms with ! last, such as level_zero:gpu;!level_zero:0."
        )
    return filters


def selected(selector: str, devices: list[str]) -> list[str]:
    """Those of Level Zero's `devices` that the selector lets torch see."""
    filters = parse_selector(selector)
    accepts_all = all(each.discards for each in filters)

    def passes(index: int) -> bool:
        matching = [each for each in filters if each.covers_level_zero and each.matches(index)]
        return (accepts_all or bool(matching)) and not any(each.discards for each in matching)

    return [device for index, device in enumerate(devices) if passes(index)]


def without_numbers(selector: str) -> str:
    """The selector to go with a mask that has already applied its device numbers."""
    filters = parse_selector(selector)
    if not any(each.by_number for each in filters):
        return selector
    terms = [
        f"{each.backend}:gpu" if each.by_number else str(each)
        for each in filters
        if not (each.by_number and each.discards)
    ]
    return ";".join(dict.fromkeys(terms)) or "*:*"
