from ds_xpu.hardware.pci import intel_gpus
from tests.cluster import sysfs


def test_discrete_cards_come_first_and_other_devices_are_left_out(tmp_path):
    sysfs.add_device(tmp_path, sysfs.INTEGRATED_SLOT, sysfs.METEOR_LAKE)
    sysfs.add_device(tmp_path, "0000:9a:00.0", sysfs.MAX_1550, kind=0x038000, cpus="2-3,8")
    sysfs.add_device(tmp_path, "0000:03:00.0", sysfs.A770, driver=None)
    sysfs.add_device(tmp_path, "0000:04:00.0", 0x4F90, kind=0x040300)  # the card's audio
    sysfs.add_device(tmp_path, "0000:05:00.0", 0x2330, vendor=0x10DE)

    gpus = intel_gpus(tmp_path)

    assert [(gpu.model, gpu.discrete, gpu.tiles, gpu.fp64, gpu.driver) for gpu in gpus] == [
        ("Arc A770", True, 1, False, None),
        ("Data Center GPU Max 1550", True, 2, True, "i915"),
        ("Meteor Lake graphics", False, 1, True, "i915"),
    ]
    assert (gpus[1].local_cpus, gpus[1].render_node) == ({2, 3, 8}, "renderD128")


def test_unknown_models_are_judged_by_their_slot(tmp_path):
    sysfs.add_device(tmp_path, sysfs.INTEGRATED_SLOT, 0x46A6)
    sysfs.add_device(tmp_path, "0000:03:00.0", 0xABCD)
    described = [(gpu.id, gpu.discrete, gpu.fp64) for gpu in intel_gpus(tmp_path)]
    assert described == [(0xABCD, True, None), (0x46A6, False, None)]


def test_a_known_card_is_discrete_wherever_a_virtual_machine_puts_it(tmp_path):
    sysfs.add_device(tmp_path, sysfs.INTEGRATED_SLOT, sysfs.B580)
    assert intel_gpus(tmp_path)[0].discrete


def test_a_machine_without_sysfs_has_no_gpus(tmp_path):
    assert intel_gpus(tmp_path / "absent") == []
