import os

OPT_IN_MARKERS = ("cluster", "huge")

# A kernel test must never pass on the torch fallback.
os.environ.setdefault("DS_XPU_REQUIRE_KERNELS", "1")
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


def pytest_addoption(parser):
    for marker in OPT_IN_MARKERS:
        parser.addoption(f"--{marker}", action="store_true", help=f"also run the {marker} tests")


def pytest_collection_modifyitems(config, items):
    left_out = [marker for marker in OPT_IN_MARKERS if not config.getoption(marker)]
    deselected = [item for item in items if any(map(item.get_closest_marker, left_out))]
    config.hook.pytest_deselected(items=deselected)
    items[:] = [item for item in items if item not in deselected]
