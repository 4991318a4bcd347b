import pytest

from ds_xpu.hardware import cards, masks
from ds_xpu.hardware.pci import intel_gpus
from tests.cluster import sysfs

# From the compute runtime's devices_base.inl and Linux's pciids.h.
MAX = "0BD0 0BD4 0BD5 0BD6 0BD7 0BD8 0BD9 0BDA 0BDB 0B69 0B6E"
BATTLEMAGE = "E202 E209 E20B E20C E20D E210 E211 E212 E215 E216 E220 E221 E222 E223"


@pytest.mark.parametrize(
    ("ids", "discrete", "driver", "fp64", "hierarchy"),
    [
        (MAX, True, "i915", True, "FLAT"),
        (BATTLEMAGE, True, "xe", True, "COMPOSITE"),
        ("4F80 5690 5693 56A0 56B3 56BF 56C0 56C1 56C2", True, "i915", False, "COMPOSITE"),
        ("7D55 7D67", False, "i915", True, "COMPOSITE"),
        ("64A0 B080 FD80 FD81 D740 D750", False, "xe", True, "COMPOSITE"),
    ],
)
def test_what_follows_from_an_id(tmp_path, ids, discrete, driver, fp64, hierarchy):
    for bus, pci_id in enumerate(ids.split(), 1):
        sysfs.add_device(tmp_path, f"0000:{bus:02x}:00.0", int(pci_id, 16))
    gpus = intel_gpus(tmp_path)
    assert len(gpus) == len(ids.split())
    for gpu in gpus:
        facts = gpu.discrete, gpu.record.family.kernel_driver, gpu.fp64, masks.hierarchy({}, [gpu])
        assert facts == (discrete, driver, fp64, hierarchy), hex(gpu.id)
        assert gpu.suits_torch


def test_a_card_without_a_display_class_is_found(tmp_path):
    sysfs.add_device(tmp_path, "0000:03:00.0", 0x674C, kind=0x120000)
    sysfs.add_device(tmp_path, "0000:00:0b.0", 0x7D1D, kind=0x120000)  # Meteor Lake's NPU
    assert [gpu.model for gpu in intel_gpus(tmp_path)] == ["Crescent Island"]


def test_no_named_model_is_hidden_by_an_earlier_row():
    for model in cards.BY_KEY.values():
        assert {cards.by_id(pci_id) for pci_id in model.ids} == {model}
        assert model.memory and model.bandwidth_gbps
        assert cards.by_name(model.name) is cards.by_name(model.key) is model


@pytest.mark.parametrize("text", ["B60", " arc pro b60 ", "Intel(R) Arc(TM) Pro B60 Graphics"])
def test_a_card_is_named_as_users_write_it(text):
    assert cards.by_name(text).memory_gib == 24


@pytest.mark.parametrize("text", ["", "arc", "h100", "b6"])
def test_an_unknown_name_gets_the_choices(text):
    with pytest.raises(ValueError, match=r"not a known card.*max1550"):
        cards.by_name(text)
