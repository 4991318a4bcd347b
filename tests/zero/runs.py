"""The launches that the tests of the fused step share."""

import re
from functools import cache
from pathlib import Path

import pytest

from tests.rigs.launch import launch, usable_ranks

JOBS = Path(__file__).with_name("jobs")
_PARALLEL = "Auto|tensor par|sequence par|shared weights|model: (Tied p|P)ipeline"
_ON_THE_DEVICE = "costs|peak|fp64 copies"
# Converting a checkpoint starts processes, and offload compiles DeepSpeed's CPU Adam.
_HEAVY = "Auto|model|universal|conversions|offload,|fp64 copies"

# How to launch, and the scenarios to leave out.
PLATFORMS = {
    "2 xpus": ({"device": "xpu", "ranks": 2}, f"{_HEAVY}|peak"),
    "1 xpu without fp64": (
        {"device": "simulated", "ranks": 1, "fp64": False},
        f"{_PARALLEL}|universal|conversions|fp64 copies",
    ),
    "2 xpus, the rest": ({"device": "xpu", "ranks": 2}, f"(?!{_HEAVY})"),
    "3 host devices": ({"device": "host", "ranks": 3}, f"{_ON_THE_DEVICE}|{_HEAVY}"),
}
QUICK = "2 xpus"


@cache
def _run(platform):
    options, left_out = PLATFORMS[platform]
    options = options | {"ranks": usable_ranks(options["device"], options["ranks"])}
    env = {"TORCHDYNAMO_DISABLE": "1"}  # the MoE gate would compile
    return launch(JOBS / "scenarios.py", f"(?!{left_out})", env=env, check=False, **options)


def each_run(*names):
    """Parametrizes a test by `name` and `ranks`: every rank's result, on each platform."""
    slow = [pytest.mark.slow]
    runs = [
        pytest.param(
            name,
            (platform, name),
            id=f"{name}, on {platform}",
            marks=[pytest.mark.xdist_group(platform), *([] if platform == QUICK else slow)],
        )
        for platform, (_, left_out) in PLATFORMS.items()
        for name in names
        if not re.match(left_out, name)
    ]
    assert runs
    return pytest.mark.parametrize(("name", "ranks"), runs, indirect=["ranks"])


@pytest.fixture
def ranks(request):
    platform, name = request.param
    return _run(platform).scenario(name)
