"""Runs examples/recipes with each choice of optimizer and base, for its memory and its loss."""

import argparse
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from numbers import Real
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from benchmarks.recipes import bases
from benchmarks.recipes.runs import Run, runs


def _measure(name: str, run: Run, scratch: Path, out: Path) -> dict[str, Any]:
    variables = os.environ | {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "NO", "TQDM_DISABLE": "1"}
    variables["DS_XPU_DISABLE" if run.choice.stock else "DS_XPU_REQUIRE_KERNELS"] = "1"
    log = out / f"{re.sub('[^a-z0-9]+', '-', name.lower())}.log"
    with TemporaryDirectory(dir=scratch) as folder, log.open("w") as output:
        rank = [sys.executable, "-m", "benchmarks.recipes.rank", name, scratch / run.base, folder]
        if subprocess.run(
            list(map(str, rank)), env=variables, stdout=output, stderr=output
        ).returncode:
            print(f"{name} failed. The end of {log}:\n{log.read_text()[-2000:]}", flush=True)
            return {}
        figures = json.loads(Path(folder, "figures.json").read_text())
    shown = {key: round(value, 4) for key, value in figures.items() if isinstance(value, Real)}
    print(f"{name}: {shown}", flush=True)
    log.with_suffix(".json").write_text(json.dumps(figures, indent=2))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recipes", description=__doc__)
    parser.add_argument("--only", type=re.compile, default="", help="a pattern for runs' names")
    parser.add_argument("--at-once", type=int, default=1, help="runs that share the device")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks/recipes"))
    arguments = parser.parse_args()
    chosen = {name: run for name, run in runs() if arguments.only.search(name)}
    if not chosen:
        parser.error(f"--only {arguments.only.pattern!r} matches no run")
    if not (device := torch.accelerator.current_accelerator(check_available=True)):
        parser.error("this needs a GPU")

    arguments.out.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as scratch, ThreadPoolExecutor(arguments.at_once) as pool:
        for base in sorted({run.base for run in chosen.values()}):
            bases.make(base, Path(scratch, base), device)
        torch.accelerator.empty_cache()
        started = [
            pool.submit(_measure, name, run, Path(scratch), arguments.out)
            for name, run in chosen.items()
        ]
    sys.exit(not all(each.result() for each in started))


if __name__ == "__main__":
    main()
