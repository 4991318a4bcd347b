"""Runs examples/train.py once for each entry of the last argument, a JSON {name: its arguments}."""

import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import NamedTemporaryFile

from ds_xpu.runtime.kernels import launch_counts
from tests.rigs.tools import REPO
from tests.rigs.worker import run_scenarios
from tests.training.jobs.start import start_distributed

sys.path.insert(0, str(REPO / "examples"))
train = import_module("train")


def run_example(arguments):
    launches_before = launch_counts().copy()
    # A real file, because DeepSpeed's check for libaio needs stderr to have a descriptor.
    with NamedTemporaryFile("w", buffering=1) as log, redirect_stdout(log), redirect_stderr(log):
        try:
            losses = train.main(arguments)
        except SystemExit as refusal:
            return {"refusal": f"{Path(log.name).read_text()}{refusal.code}"}
        printed = Path(log.name).read_text()
    return {"losses": losses, "printed": printed, "kernels": launch_counts() - launches_before}


def planned_runs():
    return {name: partial(run_example, words) for name, words in json.loads(sys.argv[-1]).items()}


if __name__ == "__main__":
    start_distributed()
    run_scenarios(planned_runs())
