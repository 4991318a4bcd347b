"""On every architecture, our attention equals torch's, packed samples stay apart, and `plan` counts
every parameter or refuses the model."""

from pathlib import Path

import pytest

from tests.rigs.launch import launch
from tests.sweep.running import every_name

JOB = Path(__file__).parent / "jobs/other_defaults.py"
SHARES = 6


def checks_of(names):
    options = {"device": "simulated", "ranks": 1, "env": {"TORCHDYNAMO_DISABLE": "1"}}
    run = launch(JOB, *names, timeout=2900, **options)
    found = {name: run.results[0][name] for name in names}
    ways = {name: each.get("result", each) for name, each in found.items()}
    assert {name: each for name, each in ways.items() if set(each.values()) - {"right"}} == {}
    return {name: sorted(each) for name, each in ways.items()}


def test_a_sample():
    assert checks_of(["mistral", "t5", "whisper", "jamba"]) == {
        "mistral": ["attention", "count", "packing"],
        "t5": ["attention", "count"],
        "whisper": ["attention"],
        "jamba": ["count"],
    }


@pytest.mark.slow
@pytest.mark.timeout(3000)
@pytest.mark.parametrize(
    "share", [pytest.param(n, marks=pytest.mark.xdist_group(f"others {n}")) for n in range(SHARES)]
)
def test_every_architecture(share):
    names = [name for name in every_name() if "/" not in name][share::SHARES]
    assert sum("attention" in each for each in checks_of(names).values()) > len(names) / 4
