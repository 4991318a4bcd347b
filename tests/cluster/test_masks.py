import pytest

from ds_xpu.hardware.masks import HIERARCHY, hierarchy, masked_devices, parse_mask
from ds_xpu.hardware.pci import intel_gpus
from tests.cluster import sysfs

EIGHT_MAX_1550 = [2] * 8


@pytest.mark.parametrize(("mode", "count"), [("FLAT", 16), ("COMBINED", 16), ("COMPOSITE", 8)])
def test_an_empty_mask_hides_nothing(mode, count):
    assert masked_devices("", mode, EIGHT_MAX_1550) == [str(index) for index in range(count)]


@pytest.mark.parametrize(
    ("mask", "mode", "devices"),
    [
        ("3,2,3", "FLAT", ["2", "3"]),
        ("10, 9,", "FLAT", ["9", "10"]),
        ("15,16", "COMBINED", ["15"]),
        ("7,8", "COMPOSITE", ["7"]),
        ("0.0,0.1", "FLAT", []),
        ("0.0,1", "COMBINED", ["1"]),
        ("0.0,0.1", "COMPOSITE", ["0.0,0.1"]),
        ("2.1,0.0,1", "COMPOSITE", ["0.0", "1", "2.1"]),
        ("1.0,1", "COMPOSITE", ["1"]),
        ("0.2", "COMPOSITE", []),
    ],
)
def test_masks_follow_level_zero(mask, mode, devices):
    assert masked_devices(mask, mode, EIGHT_MAX_1550) == devices


@pytest.mark.parametrize("mask", ["gpu0", "0-3", "010", "-1", "0;1", "0 1", "0.0.0", "9" * 5000])
def test_text_that_the_driver_would_misread_is_refused(mask):
    with pytest.raises(ValueError, match="not a device number"):
        parse_mask(mask)


@pytest.mark.parametrize(("card", "mode"), [(sysfs.MAX_1550, "FLAT"), (sysfs.B580, "COMPOSITE")])
def test_the_default_hierarchy_depends_on_the_card(tmp_path, card, mode):
    sysfs.add_device(tmp_path, "0000:03:00.0", card)
    assert hierarchy({}, intel_gpus(tmp_path)) == mode
    assert hierarchy({HIERARCHY: "COMBINED"}, intel_gpus(tmp_path)) == "COMBINED"


def test_a_hierarchy_that_the_driver_would_ignore_is_refused():
    with pytest.raises(ValueError, match="in capitals"):
        hierarchy({HIERARCHY: "composite"})
