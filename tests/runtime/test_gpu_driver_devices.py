"""Which devices ds_xpu expects, against those that Intel's driver and SYCL really list."""

import os
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ds_xpu.commands.children import Probe, run_probe
from ds_xpu.hardware import cards
from ds_xpu.hardware.masks import HIERARCHIES, HIERARCHY, MASK, masked_devices
from ds_xpu.hardware.selector import SELECTOR, selected
from tests.rigs import gpu_driver

pytestmark = pytest.mark.slow

CARDS = 3
CARD_BYTE, TILE_BYTE = 6, 15  # of a UUID, where tiles count from 1
seeded = settings(
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
numbers = st.integers(0, 3) | st.integers(0, 7)
entries = numbers.map(str) | st.builds("{}.{}".format, numbers, st.integers(0, 2))
masks = st.builds(
    lambda listed, comma, ending: comma.join(listed) + ending * bool(listed),
    st.lists(entries, max_size=5),
    st.sampled_from([",", ", "]),
    st.sampled_from(["", ","]),
)
terms = st.builds(
    "{}{}:{}".format,
    st.sampled_from(["", "", "!"]),
    st.sampled_from(["level_zero", "level_zero", "LEVEL_ZERO", "*", "opencl"]),
    st.lists(numbers.map(str) | st.sampled_from(["*", "gpu", "cpu"]), min_size=1, max_size=3).map(
        ",".join
    ),
)
selectors = st.lists(terms, min_size=1, max_size=3).map(";".join)


def expected_devices(mask, mode, tiles):
    """Each device's card and its tiles. As in the driver, only cards that are left count."""
    found = []
    for device in masked_devices(mask, mode, [tiles] * CARDS):
        if mode == "COMPOSITE":
            found.append((device.partition(".")[0], device.count(".") or tiles))
        else:
            found.append((int(device) // tiles, 1))
    cards = list(dict.fromkeys(card for card, _ in found))
    return [(cards.index(card), count) for card, count in found]


def probe_level_zero(gpu, tiles, variables):
    with gpu_driver.driver(gpu, CARDS, tiles) as rig:
        return run_probe(Probe("level_zero", variables=rig | variables), timeout=120)


def listed_devices(outcome):
    # With no hardware to fall back on, the driver crashes where it would list nothing.
    if outcome.problem.startswith("starting the Level Zero driver crashed"):
        return []
    devices = outcome.facts["devices"]
    return [(bytes.fromhex(d["uuid"])[CARD_BYTE], len(d["tile_uuids"]) or 1) for d in devices]


@settings(seeded, max_examples=100)
@given(
    st.sampled_from([("Max", 2), ("Max", 2), ("Max", 1), ("Arc A", 1), ("Battlemage", 1)]),
    st.sampled_from(HIERARCHIES),
    masks,
)
def test_masks_and_hierarchies(card, mode, mask):
    gpu, tiles = card
    outcome = probe_level_zero(gpu, tiles, {MASK: mask, HIERARCHY: mode})
    assert listed_devices(outcome) == expected_devices(mask, mode, tiles)


@settings(seeded, max_examples=60)
@given(st.sampled_from(["", "2,3,4,5"]), st.sampled_from("01"), selectors)
def test_selectors(mask, v2, selector):
    variables = {MASK: mask, SELECTOR: selector, "SYCL_UR_USE_LEVEL_ZERO_V2": v2}
    with gpu_driver.driver("Max", CARDS, tiles=2) as rig:
        command = [sys.executable, "-S", gpu_driver.LISTING_SCRIPT]
        sycl = subprocess.run(command, env=os.environ | rig | variables, capture_output=True)
    left = masked_devices(mask, "FLAT", [2] * CARDS)
    if sycl.returncode:
        with pytest.raises(ValueError, match="SYCL cannot read"):
            selected(selector, left)
    else:
        uuids = map(bytes.fromhex, sycl.stdout.decode().split())
        listed = [left[2 * uuid[CARD_BYTE] + uuid[TILE_BYTE] - 1] for uuid in uuids]
        assert listed == selected(selector, left)


@pytest.mark.parametrize("gpu", gpu_driver.GPUS)
def test_the_reports_probes_and_the_models_record_agree_with_the_driver(gpu):
    outcome = probe_level_zero(gpu, 1, {})
    assert outcome.problem == "" and len(outcome.facts["devices"]) == CARDS
    device = outcome.facts["devices"][0]
    family = cards.by_id(int.from_bytes(bytes.fromhex(device["uuid"])[2:4], "little")).family
    assert (device["fp64"], device["integrated"]) == (family.fp64, not family.discrete)
    assert device["memory"] > 0

    # Only the default hierarchy says whether a card's number may take a tile's.
    dotted = listed_devices(probe_level_zero(gpu, 1, {MASK: "0.0,1"}))
    assert dotted == expected_devices("0.0,1", family.hierarchy, 1)

    library = gpu_driver.pinned_runtime().parents[1] / "libsycl.so.9"
    with gpu_driver.driver(gpu) as rig:
        sycl = run_probe(Probe("sycl", {"library": str(library)}, rig), timeout=120)
    assert sycl.problem == "" and "level_zero" in sycl.facts["backends"]
    assert not sycl.facts["adapter_errors"] and not sycl.facts["loader_restarted"]
