import os

import pytest

# Marker -> the option that lets its tests run.
OPT_IN_MARKERS = {"slow": "all", "cluster": "cluster", "huge": "huge"}

# A kernel test must never pass on the torch fallback.
os.environ.setdefault("DS_XPU_REQUIRE_KERNELS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


def pytest_addoption(parser):
    for marker, option in OPT_IN_MARKERS.items():
        parser.addoption(f"--{option}", action="store_true", help=f"also run the {marker} tests")


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    for item in items:
        if not item.get_closest_marker("xdist_group"):  # the tests of a file share their launches
            item.add_marker(pytest.mark.xdist_group(item.nodeid.partition("::")[0]))
    left_out = [marker for marker, option in OPT_IN_MARKERS.items() if not config.getoption(option)]
    deselected = [item for item in items if any(map(item.get_closest_marker, left_out))]
    config.hook.pytest_deselected(items=deselected)
    items[:] = [item for item in items if item not in deselected]
