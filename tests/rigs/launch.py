"""Runs a script on several ranks over loopback, and collects what each rank reports.

The script's side is `tests.rigs.worker`. Start-up dominates the cost, so put many scenarios into
one launch, and keep the "fork" launcher unless the launcher is what the test is about.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest

from tests.rigs import cpu_builds, simulated_xpu
from tests.rigs.tools import REPO, TOOLS
from tests.rigs.worker import RESULTS_VARIABLE

BIN = Path(sys.executable).parent
LOOPBACK = "127.0.0.1"
DEVICE_CHOICES = ("DS_XPU_HOST_DEVICES", "DS_XPU_DISABLE", "DS_ACCELERATOR")


@dataclass
class Run:
    returncode: int
    output: str
    results: list  # what each rank reported, by rank

    def scenario(self, name):
        """Each rank's result of one scenario of `run_scenarios`. Fails the test if it failed."""
        outcomes = [result.get(name) for result in self.results]
        for rank, outcome in enumerate(outcomes):
            if outcome and "error" in outcome:
                pytest.fail(f"{name} failed on rank {rank}:\n{outcome['error']}", pytrace=False)
        if not outcomes or None in outcomes:
            pytest.fail(f"{name} did not finish:\n{self.output[-6000:]}", pytrace=False)
        return [outcome["result"] for outcome in outcomes]


@cache
def real_xpus():
    if "xpu" not in version("torch"):
        return 0
    import torch

    return torch.xpu.device_count()


def usable_ranks(device, wanted):
    """`wanted`, or fewer on a machine with fewer real XPUs, so that one card still runs a test."""
    return min(wanted, real_xpus() or wanted) if device == "xpu" else wanted


def free_port():
    with socket.socket() as listener:
        listener.bind((LOOPBACK, 0))
        return listener.getsockname()[1]


def environment(device, devices=2, **simulated):
    """The whole environment of a child process that has `devices` devices of this kind.

    "host"       ds_xpu's host devices
    "xpu"        real XPUs where there are some, else simulated ones
    "simulated"  simulated XPUs, which take the options `fp64` and `memory`
    "stock"      DeepSpeed's own CPU accelerator, with ds_xpu disabled
    """
    variables = {name: value for name, value in os.environ.items() if name not in DEVICE_CHOICES}
    variables["PATH"] = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [str(REPO), os.getenv("PYTHONPATH")]))
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    variables["HF_HUB_OFFLINE"] = "1"  # TRL would send telemetry, and Transformers ask for kernels
    if "CXX" not in variables:
        variables["CXX"] = str(Path(__file__).with_name("quick-g++"))
        variables["TORCH_EXTENSIONS_DIR"] = str(TOOLS / f"torch_extensions-{version('torch')}")
    variables |= cpu_builds.environment()
    if device == "host":
        return variables | {"DS_XPU_HOST_DEVICES": str(devices)}
    if device == "stock":
        return variables | {"DS_XPU_DISABLE": "1", "DS_ACCELERATOR": "cpu"}
    if device == "xpu" and real_xpus() and not simulated:
        if real_xpus() < devices:
            pytest.skip(f"needs {devices} XPUs, and this machine has {real_xpus()}")
        return variables
    if device in ("xpu", "simulated"):
        return variables | simulated_xpu.environment(devices, **simulated)
    raise ValueError(f"unknown device {device!r}")


def launch(
    script,
    *args,
    device="host",
    ranks=2,
    nodes=1,
    launcher="fork",
    devices=None,
    env=None,
    cwd=None,
    timeout=800,
    check=True,
    **simulated,
):
    """Run `script` on `nodes` nodes of `ranks` ranks each, with `devices` (or `ranks`) devices.

    The launchers are "deepspeed", "torchrun", "accelerate", "python" (one plain process) and
    "fork", which imports torch and DeepSpeed once, and gives each rank what `deepspeed` would.
    """
    variables = environment(device, devices or ranks, **simulated) | (env or {})
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        variables[RESULTS_VARIABLE] = scratch
        commands = [
            [str(word) for word in (*prefix, Path(script).absolute(), *args)]
            for prefix in _launcher_commands(launcher, nodes, ranks, folder)
        ]
        returncode = _run_together(commands, variables, cwd or folder, folder / "output", timeout)
        reports = sorted(folder.glob("rank*.json"), key=lambda path: int(path.stem[4:]))
        results = [json.loads(path.read_text()) for path in reports]
        run = Run(returncode, (folder / "output").read_text(errors="replace"), results)
    if check and returncode:
        pytest.fail(f"{script} exited with {returncode}:\n{run.output[-8000:]}", pytrace=False)
    return run


def _launcher_commands(launcher, nodes, ranks, folder):
    port = free_port()
    master = [f"--master_addr={LOOPBACK}", f"--master_port={port}"]
    if launcher == "python":
        return [[sys.executable]]
    if launcher == "fork":
        return [[sys.executable, "-m", "tests.rigs.fork_ranks", nodes, ranks, port]]
    if launcher == "torchrun":
        shape = [f"--nnodes={nodes}", f"--nproc_per_node={ranks}", f"--local_addr={LOOPBACK}"]
        return [[BIN / "torchrun", *master, *shape, f"--node_rank={n}"] for n in range(nodes)]
    if launcher == "accelerate":
        master = [f"--main_process_ip={LOOPBACK}", f"--main_process_port={port}"]
        return [[BIN / "accelerate", "launch", "--multi_gpu", f"--num_processes={ranks}", *master]]
    if launcher == "deepspeed" and nodes == 1:
        return [[BIN / "deepspeed", *master, f"--num_gpus={ranks}"]]
    if launcher == "deepspeed":
        hostfile = folder / "hostfile"
        hostfile.write_text("".join(f"127.0.0.{n + 1} slots={ranks}\n" for n in range(nodes)))
        shape = [f"--hostfile={hostfile}", "--no_ssh"]
        return [[BIN / "deepspeed", *master, *shape, f"--node_rank={n}"] for n in range(nodes)]
    raise ValueError(f"unknown launcher {launcher!r}")


def _run_together(commands, variables, cwd, output_path, timeout):
    """The first exit status that is not 0, if any. No process is left behind."""
    deadline = time.monotonic() + timeout
    with output_path.open("a") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        running = [psutil.Popen(c, env=variables, cwd=cwd, **streams) for c in commands]
        try:
            while running and time.monotonic() < deadline:
                finished, running = psutil.wait_procs(running, timeout=1)
                for process in finished:
                    if process.returncode:
                        return int(process.returncode)
            if running:
                output.write(f"\nStopped after {timeout} s.\n")
            return 124 if running else 0
        finally:
            for process in running:
                _kill_tree(process)


def _kill_tree(root):
    with suppress(psutil.NoSuchProcess):
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        root.wait()
