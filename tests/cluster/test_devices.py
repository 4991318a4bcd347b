"""Slots to masks, on hardware that the simulated device cannot be: torch's answers are given."""

from types import SimpleNamespace

import pytest
import torch

from ds_xpu.hardware import devices, pci
from ds_xpu.hardware.devices import DeviceError
from ds_xpu.hardware.masks import HIERARCHY, MASK, PCI_ORDER
from ds_xpu.hardware.selector import SELECTOR
from tests.cluster import sysfs


@pytest.fixture
def machine(monkeypatch, tmp_path, environ):
    def build(cards, *, torch_sees, first=None, variables=None):
        for bus, card in enumerate(cards, start=3):
            integrated = card == sysfs.METEOR_LAKE
            address = sysfs.INTEGRATED_SLOT if integrated else f"0000:{bus:02x}:00.0"
            sysfs.add_device(tmp_path, address, card)
        gpus = pci.intel_gpus(tmp_path)
        properties = SimpleNamespace(device_id=first or gpus[0].id, name="Arc Graphics")
        monkeypatch.setattr(pci, "intel_gpus", lambda: gpus)
        monkeypatch.setattr(torch.xpu, "init", lambda: None)
        monkeypatch.setattr(torch.xpu, "device_count", lambda: torch_sees)
        monkeypatch.setattr(torch.xpu, "get_device_properties", lambda index: properties)
        monkeypatch.setattr(devices, "count_unfiltered_xpus", lambda: sum(g.tiles for g in gpus))
        environ.update(variables or {})

    return build


def given_to_workers(environ, slots, find=devices.xpu_devices):
    workers = dict(environ)
    find().assign(workers, slots)
    return workers


@pytest.mark.parametrize(
    ("variables", "torch_sees", "slots", "mask"),
    [
        ({}, 16, [14, 15], "14,15"),
        ({MASK: "11,10,2"}, 3, [0, 2], "2,11"),
        ({MASK: "0.0,0.1,3.1", HIERARCHY: "COMPOSITE"}, 2, [0], "0.0,0.1"),
        ({MASK: "0.0,0.1,3.1", HIERARCHY: "COMPOSITE"}, 2, [1], "3.1"),
        ({MASK: "0.0,5,6"}, 2, [0], "5"),
    ],
)
def test_slots_count_within_the_mask(machine, environ, variables, torch_sees, slots, mask):
    machine([sysfs.MAX_1550] * 8, torch_sees=torch_sees, variables=variables)
    assert given_to_workers(environ, slots)[MASK] == mask


def test_a_numbered_selector_is_folded_into_the_mask(machine, environ):
    machine([sysfs.B580] * 6, torch_sees=2, variables={MASK: "2,3,4,5", SELECTOR: "level_zero:1,3"})
    workers = given_to_workers(environ, [1])
    assert (workers[MASK], workers[SELECTOR]) == ("5", "level_zero:gpu")


def test_the_count_is_taken_after_sycl_has_applied_the_selector(machine, monkeypatch):
    machine([sysfs.B580] * 2, torch_sees=2, variables={SELECTOR: "level_zero:1,2"})
    started = lambda: monkeypatch.setattr(torch.xpu, "device_count", lambda: 1)  # noqa: E731
    monkeypatch.setattr(torch.xpu, "init", started)
    assert devices.xpu_devices().entries == ["1"]


def test_a_selector_of_tiles_is_passed_on_whole_or_refused(machine, environ):
    variables = {SELECTOR: "level_zero:0.*", HIERARCHY: "COMPOSITE"}
    machine([sysfs.MAX_1550] * 2, torch_sees=2, variables=variables)
    assert given_to_workers(environ, [0, 1]) == environ | {MASK: ""}
    with pytest.raises(DeviceError, match="Use all 2 devices"):
        given_to_workers(environ, [0])


def test_a_selector_without_level_zero_selects_none(machine):
    machine([sysfs.B580] * 2, torch_sees=2, variables={SELECTOR: "opencl:gpu"})
    with pytest.raises(DeviceError, match="opencl:gpu selects none of the 2 XPU"):
        devices.xpu_devices()


def test_tile_entries_on_max_name_the_hierarchy_that_they_need(machine):
    machine([sysfs.MAX_1550] * 2, torch_sees=0, variables={MASK: "0.0,0.1"})
    with pytest.raises(DeviceError, match=f"none of the 4 XPU.*need {HIERARCHY}=COMPOSITE"):
        devices.xpu_devices()


def test_an_integrated_gpu_beside_a_card_is_not_a_slot(machine, environ):
    machine([sysfs.METEOR_LAKE, sysfs.B580], torch_sees=1, variables={MASK: "1,0"})
    assert given_to_workers(environ, [0])[MASK] == "0"
    with pytest.raises(DeviceError, match="offers 1 XPU"):
        given_to_workers(environ, [0, 1])


@pytest.mark.parametrize(
    ("variables", "fix"),
    [({MASK: "1"}, f"Change {MASK}=1"), ({}, "ds_xpu_report"), ({PCI_ORDER: "1"}, "Unset")],
)
def test_falling_back_on_the_integrated_gpu_is_refused(machine, variables, fix):
    cards = [sysfs.METEOR_LAKE, sysfs.B580]
    machine(cards, torch_sees=1, first=sysfs.METEOR_LAKE, variables=variables)
    with pytest.raises(DeviceError, match=f"integrated.*{fix}"):
        devices.xpu_devices()


def test_an_integrated_gpu_alone_is_used(machine):
    machine([sysfs.METEOR_LAKE], torch_sees=1)
    assert devices.xpu_devices().entries == ["0"]


def test_host_devices_obey_the_mask(environ):
    environ.update({"DS_XPU_HOST_DEVICES": "4", MASK: "3,1,9"})
    assert given_to_workers(environ, [1], devices.host_devices)[MASK] == "3"
    with pytest.raises(DeviceError, match=f"offers 2 host device.*{MASK}=3,1,9.*widen"):
        given_to_workers(environ, [0, 1, 2], devices.host_devices)
    with pytest.raises(DeviceError, match="no slots"):
        given_to_workers(environ, [], devices.host_devices)

    environ[MASK] = "4"
    with pytest.raises(DeviceError, match=r"selects none of the 4 host device.*from 0 to 3"):
        devices.host_devices()


def test_an_empty_selector_is_refused_before_sycl_aborts_on_it(environ):
    environ[SELECTOR] = ""
    with pytest.raises(ValueError, match="set but empty"):
        devices.check_filters()
