"""Runs the sweep's job on two ranks, and starts it again after a model that ends or hangs it."""

import os
from functools import cache
from pathlib import Path

import pytest

from tests.rigs.launch import environment, launch
from tests.rigs.tools import TOOLS

JOB = Path(__file__).parent / "jobs/train.py"
VISION = TOOLS / "vision"


def _launch(names, device, variables=None, **options):
    if not VISION.exists():
        pytest.skip("needs timm and diffusers: run .ci/install-vision.sh")
    path = os.pathsep.join([environment(device)["PYTHONPATH"], str(VISION)])
    env = {"PYTHONPATH": path, "TORCHDYNAMO_DISABLE": "1"} | (variables or {})
    return launch(JOB, *names, device=device, env=env, timeout=7200, **options)


@cache
def every_name():
    return _launch([], "host", launcher="python").results[0]


def sweep(names, device="host", variables=None):
    """By model and by way: "right", or what went wrong. A model that is not tiny has no ways."""
    found, waiting = {}, list(names)
    while waiting:
        run = _launch(waiting, device, variables, check=False)
        for name in list(waiting):
            waiting.remove(name)
            ranks = [result.get(name) for result in run.results]
            if len(ranks) < 2 or not all(ranks):
                found[name] = {"the job": f"raised: {run.output[-3000:]}"}
                break
            found[name] = {}
            for rank in ranks:
                for way, outcome in rank.get("result", {"the job": rank.get("error")}).items():
                    if found[name].get(way, "right") == "right":
                        found[name][way] = outcome
    return found


def faults(outcomes):
    by_model = {n: {w: o for w, o in ways.items() if o != "right"} for n, ways in outcomes.items()}
    return {name: ways for name, ways in by_model.items() if ways}
