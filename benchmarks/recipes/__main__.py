"""Runs examples/recipes as on one Arc B580 with 64 GB of RAM, beside the resident job."""

import argparse
import gc
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from benchmarks.recipes import bases, resident
from benchmarks.recipes.runs import RUNS

_VARIABLES = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "NO", "DS_XPU_REQUIRE_KERNELS": "1"}


def _measure(name: str) -> dict[str, Any]:
    """The recipe prints what it chose, with the planner's estimates."""
    with TemporaryDirectory() as scratch:
        bases.make(RUNS[name].base, base := Path(scratch, "base"))
        rank = [sys.executable, "-m", "benchmarks.recipes.rank", name, str(base), scratch]
        if subprocess.run(rank, env=_VARIABLES | os.environ).returncode:
            return {}
        return json.loads(Path(scratch, "figures.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recipes", description=__doc__)
    parser.add_argument("--only", type=re.compile, default="", help="a pattern for runs' names")
    parser.add_argument("--alone", action="store_true", help="without the resident jobs")
    arguments = parser.parse_args()
    if not (chosen := [name for name in RUNS if arguments.only.search(name)]):
        parser.error(f"--only {arguments.only.pattern!r} matches no run")
    if not (device := torch.accelerator.current_accelerator(check_available=True)):
        parser.error("this needs a GPU")

    found = {}
    for name in chosen:
        found[name] = figures = _measure(name)
        if figures and not arguments.alone:
            figures["resident seconds"] = round(resident.seconds(RUNS[name], device), 3)
            gc.collect()
            torch.accelerator.empty_cache()
        print(f"{name}: {figures or 'failed'}", flush=True)
    sys.exit(not all(found.values()))


if __name__ == "__main__":
    main()
