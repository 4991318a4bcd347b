"""Whole training steps of the example on a host device, beside DeepSpeed's own CPU accelerator."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.case import Figures

_EXAMPLES = Path(__file__).parents[1] / "examples"
_BIN = Path(sys.executable).parent
_ACCELERATORS = {
    "ds_xpu": {"DS_XPU_HOST_DEVICES": "1"},
    "stock DeepSpeed": {"DS_XPU_DISABLE": "1", "DS_ACCELERATOR": "cpu"},
}
_TURNS = 5


def _speeds(variables: dict[str, str]) -> list[float]:
    """Tokens/s of each progress line but the first, which includes loading the op."""
    local = {"GLOO_SOCKET_IFNAME": "lo", "PATH": f"{_BIN}{os.pathsep}{os.environ['PATH']}"}
    with tempfile.TemporaryDirectory() as checkpoints:
        command = [
            *(f"{_BIN}/deepspeed", "--num_gpus=1", "--master_addr=127.0.0.1"),
            f"{_EXAMPLES}/train.py",
            f"--deepspeed_config={_EXAMPLES}/configs/zero2.json",
            f"--checkpoint_dir={checkpoints}",
            "--steps=200",
        ]
        finished = subprocess.run(
            command, env=os.environ | local | variables, capture_output=True, text=True
        )
    speeds = re.findall(r"([\d,]+) tokens/s", finished.stdout)
    if finished.returncode or not speeds:
        raise RuntimeError(f"the example failed:\n{finished.stdout}{finished.stderr}")
    return [float(speed.replace(",", "")) for speed in speeds[1:]]


def _tokens_per_second() -> dict[str, float]:
    speeds: dict[str, list[float]] = {name: [] for name in _ACCELERATORS}
    for _ in range(_TURNS):
        for name, variables in _ACCELERATORS.items():
            speeds[name] += _speeds(variables)
    # The 90th percentile, since other jobs on the machine can only slow a run down.
    return {
        f"tokens/s of the example, {name}": statistics.quantiles(speeds[name], n=10)[-1]
        for name in speeds
    }


def figures(device: torch.device) -> Figures:
    return {"example": _tokens_per_second} if device.type == "cpu" else {}
