import pytest

from ds_xpu.hardware.selector import parse_selector, selected, without_numbers


@pytest.mark.parametrize(
    ("selector", "devices"),
    [
        ("", "abc"),
        ("opencl:gpu;level_zero:gpu", "abc"),
        ("LEVEL_ZERO:2,0,;", "ac"),
        ("*:1", "b"),
        ("level_zero:*;!level_zero:1", "ac"),
        ("!opencl:*", "abc"),
        ("opencl:*", ""),
        ("level_zero:cpu,7", ""),
    ],
)
def test_the_selector_picks_by_position(selector, devices):
    assert selected(selector, list("abc")) == list(devices)


@pytest.mark.parametrize(
    "selector",
    ["level_zero:gpu:2", "level_zero", "0,1", "level_zero: 1", "!level_zero:0;level_zero:*"],
)
def test_text_that_sycl_cannot_read_is_refused(selector):
    with pytest.raises(ValueError, match="such as level_zero:gpu"):
        parse_selector(selector)


@pytest.mark.parametrize(
    ("selector", "widened"),
    [
        ("opencl:gpu;Level_Zero:gpu", "opencl:gpu;Level_Zero:gpu"),
        ("level_zero:1,3;opencl:0", "level_zero:gpu;opencl:0"),
        ("level_zero:*;!level_zero:0", "level_zero:*"),
        ("!level_zero:0", "*:*"),
    ],
)
def test_only_level_zero_numbers_are_taken_out(selector, widened):
    assert without_numbers(selector) == widened
